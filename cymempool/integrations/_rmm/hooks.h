/* What RMM's bridge calls. The hooks can be called on any thread, with or without the GIL. */
#ifndef CYM_RMM_HOOKS_H
#define CYM_RMM_HOOKS_H

#include <stddef.h>

enum { CYM_RMM_OK, CYM_RMM_OUT_OF_MEMORY, CYM_RMM_FAILED };
enum { CYM_RMM_ERROR_SIZE = 2048 };

/* A hook that fails writes why to `error`, which has CYM_RMM_ERROR_SIZE bytes. */
typedef struct cym_rmm_hooks {
    /* With `is_sync` the stream is not used, and the block is usable at once on any stream. */
    int (*allocate)(int device, size_t size, size_t alignment, void *stream, int is_sync, void **ptr,
                    char *error);
    /* If it fails the block stays allocated. */
    int (*deallocate)(int device, void *ptr, void *stream, char *error);
} cym_rmm_hooks;

#endif
