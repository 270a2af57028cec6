# For code that may be called with or without the GIL, on any thread, even during exit.

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <unistd.h>
    #if PY_VERSION_HEX < 0x030D0000
    #define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
    #endif
    /* PyGILState_Check() answers yes whenever it cannot tell. */
    static inline int cym_holds_gil(void) {
        PyThreadState *running = PyThreadState_GetUnchecked();
        return running != NULL && running == PyGILState_GetThisThreadState();
    }
    #define cym_is_python_thread() (Py_IsInitialized() && PyGILState_GetThisThreadState() != NULL)
    static inline void *cym_drop_gil(void) { return cym_holds_gil() ? PyEval_SaveThread() : NULL; }
    static void cym_hang(void *unused) {
        for (;;) pause();
    }
    /* During exit Python ends a thread that asks for the GIL with pthread_exit(), which aborts the process if
     * it unwinds a C++ destructor. So the thread hangs instead, as Python 3.14 has it do. */
    __attribute__((noinline, unused)) static void cym_restore_or_hang(PyThreadState *state) {
        pthread_cleanup_push(cym_hang, NULL);
        PyEval_RestoreThread(state);
        pthread_cleanup_pop(0);
    }
    static inline void cym_retake_gil(void *dropped) {
        if (dropped) cym_restore_or_hang((PyThreadState *)dropped);
    }
    """
    bint holds_gil "cym_holds_gil"()
    # Only such a thread may take the GIL: its holder may be waiting for a thread that Python does not know.
    bint is_python_thread "cym_is_python_thread"()
    void* drop_gil "cym_drop_gil"()  # NULL if this thread did not hold it
    void retake_gil "cym_retake_gil"(void* dropped)
