// Private pools: those of CUDA graphs, of torch.cuda.MemPool and of torch.compile's graph trees.
//
// PyTorch's own allocator keeps them, so sharing and checkpoints behave exactly as PyTorch expects. It
// takes their segments from the device's pool (but see releases.hpp). It also keeps the tensors that are
// older than the install.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "releases.hpp"

namespace cymempool {

class PrivatePools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    // Is held around every call to `native`. Gathering a stack can take the GIL under it, so nobody waits
    // for it holding the GIL. The collector may then free a tensor, so it is recursive.
    struct Section {
        Section() { ++depth_; }
        ~Section() { --depth_; }
        WithoutGil without_gil;
        std::lock_guard<std::recursive_mutex> guard{mutex_};
    };

    static inline CUDAAllocator *native;

    // For an allocator that had been started before the install. It frees its tensors without asking us.
    static void adopt_earlier_memory() {
        Section section;
        was_started_ = true;
        for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device)
            use_device(device);
        native->attachAllocatorTraceTracker([](const caching::TraceEntry &entry) {
            if (!depth_) {
                is_stale_ = true;
                collect_later(entry.device_);
            }
        });
        count();
    }

    // Null unless a scope claims the stream.
    static void *allocate(size_t size, const cym_torch_stream &stream) {
        if (is_stale_.load(std::memory_order_relaxed))
            release_earlier_memory();
        if (!scope_count_.load())
            return nullptr;
        // Getting a segment may wait or run Python, so it is done between two tries, under no lock.
        Segment segment;
        while (true) {
            try {
                return try_to_allocate(size, stream, segment);
            } catch (const SegmentNeeded &needed) {
                segment.reset(allocate_with(hooks->allocate_segment, needed.size, stream), needed.size);
            }
        }
    }

    static void deallocate(void *ptr) {
        Section section;
        native->raw_delete(ptr);
        count();
    }

    static void record_stream(void *ptr, CUDAStream stream, c10::Device device) {
        Section section;
        struct Borrowed {
            c10::DataPtr data;
            ~Borrowed() { data.release_context(); }
        } borrowed{{ptr, ptr, native->raw_deleter(), device}};
        native->recordStream(borrowed.data, stream);
    }

#if CYMEMPOOL_SUPPLIES_SEGMENTS
    // A pointer to an allocator, raw or shared as the release of PyTorch has it.
    template <class Pointer>
    static Pointer source_of(void (CUDAAllocator::*)(DeviceIndex, MempoolId_t, Pointer));
    using Source = decltype(source_of(&CUDAAllocator::createOrIncrefPool));

    static void create_or_hold(DeviceIndex device, MempoolId_t id, Source custom = nullptr) {
        Section section;
        const bool is_new = !exists(device, id);
        Pool &pool = pool_for(device, id);
        if (!custom && is_new) {
            pool.source = source_for(pool, device);
            custom = as_source(pool.source);
        }
        native->createOrIncrefPool(device, pool.id, custom);
    }
#else
    static void create_or_hold(DeviceIndex device, MempoolId_t id) {
        Section section;
        native->ensureExistsAndIncrefPool(device, pool_for(device, id).id);
    }
#endif

    static void begin(DeviceIndex device, MempoolId_t id, const Filter &filter) {
        // A capture's filter accepts no stream until it has begun. That of `use_mem_pool` accepts this one.
        const CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
        const bool is_graphs = !filter(current);
        const Scope scope{{device, id}, filter, describe(current), is_graphs || is_capturing(current), is_graphs};
        if (scope.is_capture)
            hooks->begin_capture(&scope.stream);
        try {
            Section section;
            const bool is_new = !exists(device, id);
            if (is_new)
                create_or_hold(device, id);
            Pool &pool = pool_for(device, id);
            pool.is_fixed |= scope.is_capture;
            ignore_expandable_segments(*native, pool.id);
            native->beginAllocateToPool(device, pool.id, filter);
            if (is_new)
                native->releasePool(device, pool.id);
            state().scopes.push_back(scope);
            ++scope_count_;
        } catch (...) {
            if (scope.is_capture)
                hooks->end_capture(&scope.stream);
            throw;
        }
    }

    static void end(DeviceIndex device, MempoolId_t id) {
        Section section;
        native->endAllocateToPool(device, native_id(device, id));
        auto &scopes = state().scopes;
        for (auto scope = scopes.end(); scope != scopes.begin();) {
            if ((--scope)->key == Key(device, id)) {
                if (scope->is_capture)
                    hooks->end_capture(&scope->stream);
                scopes.erase(scope);
                --scope_count_;
                return;
            }
        }
    }

    static void release(DeviceIndex device, MempoolId_t id) {
        Section section;
        const bool is_last = native->getPoolUseCount(device, native_id(device, id)) == 1;
        native->releasePool(device, native_id(device, id));
        if (is_last) {
            pool_for(device, id).is_released = true;
            collect_later(device);
        }
    }

    // After a call that begins or ends a graph's capture has failed, does what PyTorch has left undone.
    // Both calls are about the current stream, whichever thread began the capture.
    static void end_failed_capture() {
        const CUDAStream current = c10::cuda::getCurrentCUDAStream();
        Section section;
        auto &scopes = state().scopes;
        const auto scope = std::find_if(scopes.rbegin(), scopes.rend(), [&](const Scope &each) {
            return each.is_graphs && each.stream.handle == current.stream();
        });
        if (scope == scopes.rend() || scope->filter(current)) // Its capture goes on.
            return;
#if CYMEMPOOL_CLOSES_FAILED_CAPTURES
        hooks->end_capture(&scope->stream);
        scope->is_capture = scope->is_graphs = false;
#else
        const auto [device, id] = Key(scope->key);
        end(device, id);
        release(device, id);
#endif
    }

    // Gives back the idle segments of one released pool, or of all for the null id.
    static void collect([[maybe_unused]] MempoolId_t id) {
        Section section;
        if (!may_collect())
            return;
        {
            Pause pause;
#if CYMEMPOOL_SUPPLIES_SEGMENTS
            for (MempoolId_t each : native_ids(id))
                native->emptyCache(each);
#else
            native->emptyCache(); // It asks for the active pool itself.
#endif
        }
        count();
        count_segments();
        for (auto pool = state().pools.begin(); pool != state().pools.end();) {
            if (pool->second.is_released && !pool->second.segments) {
                hooks->forget_graphs(pool->second.graphs);
                pool = state().pools.erase(pool);
            } else {
                ++pool;
            }
        }
    }

    // When memory is short: gives back the idle segments of live pools too. True if there were any.
    //
    // PyTorch frees only those of a released pool. So the pool goes on under a new id, and the old one is
    // released with whatever tensors it still has.
    static bool shed([[maybe_unused]] DeviceIndex device) {
        bool has_shed = false;
#if CYMEMPOOL_SUPPLIES_SEGMENTS
        if (depth_ || !is_in_use_)
            return false;
        Section section;
        if (!may_collect())
            return false;
        {
            Pause pause;
            for (auto &[key, pool] : state().pools) {
                const bool may_shed = pool.source && !pool.is_released && !pool.is_fixed && !pool.graphs;
                if (key.first == device && may_shed && has_idle_segment(device, pool)) {
                    renew(device, pool);
                    has_shed = true;
                }
            }
        }
        if (has_shed)
            collect({});
#endif
        return has_shed;
    }

    // A free block of a pool that was made with `use_on_oom`, or null. Like PyTorch, only outside other pools.
    static void *borrow([[maybe_unused]] size_t size, [[maybe_unused]] const cym_torch_stream &stream) {
#if CYMEMPOOL_SUPPLIES_SEGMENTS
        if (!is_in_use_)
            return nullptr;
        Section section;
        const auto handle = static_cast<cudaStream_t>(stream.handle);
        const auto device = static_cast<DeviceIndex>(stream.device);
        for (const Scope &scope : state().scopes)
            if (scope.key.first == device && (scope.is_capture || scope.filter(handle)))
                return nullptr;
        for (auto &[key, pool] : state().pools) {
            if (key.first == device && pool.lends && !pool.is_released && has_free_block(pool, size, stream)) {
                Pause pause;
                native->beginAllocateToPool(device, pool.id, [](cudaStream_t) { return true; });
                const auto close = c10::make_scope_exit([&, id = pool.id] {
                    native->endAllocateToPool(device, id);
                    native->releasePool(device, id);
                });
                void *ptr = native->raw_alloc_with_stream(size, handle);
                count();
                return ptr;
            }
        }
#endif
        return nullptr;
    }

    // These three run under a Section.
    static void set_lending(DeviceIndex device, MempoolId_t id, bool lends = true) {
        pool_for(device, id).lends = lends;
    }

    // The pool keeps its segments for as long as it lives.
    static void fix(DeviceIndex device, MempoolId_t id) { pool_for(device, id).is_fixed = true; }

    // Turns the arguments of a call into those for `native`.
    template <class... Rest> static void translate(DeviceIndex &device, MempoolId_t &id, Rest &...) {
        id = native_id(device, id);
    }
    template <class... Any> static void translate(const Any &...) {} // The call names no pool.

    template <class... Rest> static caching::SnapshotInfo snapshot(MempoolId_t id, Rest... rest) {
        Section section;
        std::optional<caching::SnapshotInfo> all;
        for (MempoolId_t each : native_ids(id)) {
            caching::SnapshotInfo part = snapshot_of(*native, each, rest...);
            if (all)
                all->segments.insert(all->segments.end(), part.segments.begin(), part.segments.end());
            else
                all = std::move(part);
        }
        for (auto &segment : all->segments)
            for (const auto &[key, pool] : state().pools)
                if (!pool.earlier_ids.empty() && pool.has_had(segment.owner_private_pool_id))
                    segment.owner_private_pool_id = key.second;
        return std::move(*all);
    }
    static caching::SnapshotInfo snapshot() { return snapshot(MempoolId_t()); }

    // The start of the segment of ours that holds an address, or null.
    static char *segment_at(void *ptr) {
        Section section;
        const auto &segments = state().segments;
        auto found = segments.upper_bound(static_cast<char *>(ptr));
        if (found == segments.begin())
            return nullptr;
        --found;
        return ptr < found->first + found->second ? found->first : nullptr;
    }

    // Brings the hooks' figures up to date, and returns those of `native`.
    static DeviceStats stats(DeviceIndex device) {
        if (!is_in_use_)
            return {};
        Section section;
        count();
        return native->getDeviceStats(device);
    }

    // Tells the hooks what is live. Under a Section.
    static void count() {
        for (const auto &[device, supplied] : state().supplied) {
            const auto stats = native->getDeviceStats(device);
            const int64_t requested = stats.requested_bytes[0].current;
            const cym_torch_amount live{stats.allocation[0].current, stats.allocated_bytes[0].current, requested};
            const cym_torch_amount active{stats.active[0].current, stats.active_bytes[0].current, requested};
            const int64_t outside = std::max<int64_t>(stats.reserved_bytes[0].current - supplied, 0);
            hooks->count_private(device, &live, &active, outside);
        }
    }

  private:
    using Key = std::pair<DeviceIndex, MempoolId_t>;

    struct Pool {
        MempoolId_t id; // under which `native` knows it
        std::vector<MempoolId_t> earlier_ids;
        std::shared_ptr<CUDAAllocator> source; // null if the program brought its own
        void *graphs = nullptr;
        size_t segments = 0;
        bool is_released = false, is_fixed = false, lends = false;

        bool has_had(MempoolId_t other) const {
            return other == id || std::count(earlier_ids.begin(), earlier_ids.end(), other);
        }
    };

    struct Scope {
        Key key;
        Filter filter;
        cym_torch_stream stream;
        bool is_capture;
        bool is_graphs; // It is the one that `CUDAGraph::capture_begin` opens.
    };

    struct State {
        std::map<Key, Pool> pools;
        std::vector<Scope> scopes;
        std::map<DeviceIndex, int64_t> supplied; // the bytes of our segments, for each device in use
        std::map<char *, size_t> segments;
    };

    struct SegmentNeeded {
        size_t size;
    };

    // A segment that `native` has not taken yet.
    struct Segment {
        ~Segment() { reset(nullptr, 0); }
        void reset(void *new_ptr, size_t new_size) {
            if (ptr)
                hooks->free_segment(ptr, nullptr);
            ptr = new_ptr, size = new_size;
        }
        void *ptr = nullptr;
        size_t size = 0;
    };

    // Closes every scope for a moment: PyTorch's allocator frees little while one is open.
    struct Pause {
        Pause() {
            for (const Scope &scope : state().scopes)
                native->endAllocateToPool(scope.key.first, state().pools.at(scope.key).id);
        }
        ~Pause() {
            for (const Scope &scope : state().scopes) {
                native->beginAllocateToPool(scope.key.first, state().pools.at(scope.key).id, scope.filter);
                native->releasePool(scope.key.first, state().pools.at(scope.key).id);
            }
        }
    };

    // Never destroyed: tensors and graphs can outlive static objects.
    static State &state() {
        static State *const state = new State;
        return *state;
    }

    static void use_device(DeviceIndex device) {
        state().supplied.try_emplace(device);
        is_in_use_ = true;
    }

    static Pool &pool_for(DeviceIndex device, MempoolId_t id) {
        use_device(device);
        return state().pools.try_emplace({device, id}, Pool{id}).first->second;
    }

    static bool exists(DeviceIndex device, MempoolId_t id) {
        if (state().pools.count({device, id}))
            return true;
        try {
            return was_started_ && native->getPoolUseCount(device, id) >= 0; // older than the install
        } catch (const c10::Error &) {
            return false;
        }
    }

    static MempoolId_t native_id(DeviceIndex device, MempoolId_t id) {
        const auto found = state().pools.find({device, id});
        return found == state().pools.end() ? id : found->second.id;
    }

    // Every id that a pool has had.
    static std::set<MempoolId_t> native_ids(MempoolId_t id) {
        std::set<MempoolId_t> ids{id};
        for (const auto &[key, pool] : state().pools) {
            if (key.second == id) {
                ids.insert(pool.earlier_ids.begin(), pool.earlier_ids.end());
                ids.insert(pool.id);
            }
        }
        return ids;
    }

    static void *try_to_allocate(size_t size, const cym_torch_stream &stream, Segment &segment) {
        Section section;
        const auto handle = static_cast<cudaStream_t>(stream.handle);
        bool claimed = false;
        for (const Scope &scope : state().scopes) {
            if (scope.key.first == stream.device && scope.filter(handle)) {
                call(hooks->note_graph, &state().pools.at(scope.key).graphs, &stream);
                claimed = true;
            }
        }
        if (!claimed)
            return nullptr;
        const auto restore = c10::make_scope_exit([outer = std::exchange(offer_, &segment)] { offer_ = outer; });
        void *ptr = native->raw_alloc_with_stream(size, handle);
        count();
        return ptr;
    }

    static bool may_collect() {
        const auto blocks = [](const Scope &scope) { return scope.is_capture || !CYMEMPOOL_SUPPLIES_SEGMENTS; };
        return is_in_use_ && std::none_of(state().scopes.begin(), state().scopes.end(), blocks);
    }

    static bool has_released_pool() {
        const auto is_released = [](const auto &pool) { return pool.second.is_released; };
        return std::any_of(state().pools.begin(), state().pools.end(), is_released);
    }

    // Released pools wait for a trim or a shortage (see segments.pyx), and PyTorch cannot free around them.
    static void release_earlier_memory() {
        Section section;
        is_stale_ = false;
        const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        if (depth_ == 1 && state().scopes.empty() && !has_released_pool())
            collect({});
        count();
    }

    // No hook sees a segment that PyTorch takes from cudaMalloc, so its allocator is asked what is left.
    static void count_segments() {
#if !CYMEMPOOL_SUPPLIES_SEGMENTS
        for (auto &[key, pool] : state().pools)
            pool.segments = 0;
        const c10::cuda::MemPoolContext every_pool(nullptr);
        for (const auto &segment : native->snapshot().segments) {
            const auto found = state().pools.find({segment.device, segment.owner_private_pool_id});
            if (found != state().pools.end())
                ++found->second.segments;
        }
#endif
    }

#if CYMEMPOOL_SUPPLIES_SEGMENTS
    template <class Pointer = Source> static Pointer as_source(const std::shared_ptr<CUDAAllocator> &source) {
        if constexpr (std::is_pointer_v<Pointer>)
            return source.get();
        else
            return source;
    }

    static bool has_idle_segment(DeviceIndex device, const Pool &pool) {
        const auto segments = native->snapshot(pool.id).segments;
        return std::any_of(segments.begin(), segments.end(),
                           [&](const auto &segment) { return segment.device == device && !segment.active_size; });
    }

    static bool has_free_block(const Pool &pool, size_t size, const cym_torch_stream &stream) {
        constexpr size_t largest_small = 1 << 20; // PyTorch keeps smaller blocks in segments of their own.
        for (const auto &segment : native->snapshot(pool.id).segments) {
            const bool suits = segment.device == stream.device && segment.stream == stream.handle;
            for (const auto &block : segment.blocks)
                if (suits && segment.is_large == (size > largest_small) && !block.active && block.size >= size)
                    return true;
        }
        return false;
    }

    static void renew(DeviceIndex device, Pool &pool) {
        static c10::cuda::CaptureId_t last = -1; // PyTorch's own ids count up from 1.
        const MempoolId_t old = std::exchange(pool.id, MempoolId_t(0, --last));
        pool.earlier_ids.push_back(old);
        const int holders = native->getPoolUseCount(device, old);
        for (int index = 0; index < holders; ++index) {
            native->createOrIncrefPool(device, pool.id, index ? nullptr : as_source(pool.source));
            native->releasePool(device, old);
        }
    }

    static void *take_segment(size_t size, DeviceIndex device) {
        if (offer_ && offer_->ptr && offer_->size == size)
            return std::exchange(offer_->ptr, nullptr);
        if (offer_)
            throw SegmentNeeded{size};
        // A storage that is older than the install grows in `native` without asking us.
        const cym_torch_stream stream = describe(c10::cuda::getCurrentCUDAStream(device));
        void *ptr = nullptr;
        ++depth_;
        const auto restore = c10::make_scope_exit([] { --depth_; });
        call(hooks->allocate_segment, size, &stream, &ptr);
        return ptr;
    }

    static std::shared_ptr<CUDAAllocator> source_for(Pool &pool, DeviceIndex device) {
        return torch::cuda::CUDAPluggableAllocator::createCustomAllocator(
            [&pool, device](size_t size, int, cudaStream_t) {
                void *ptr = take_segment(size, device);
                ++pool.segments;
                state().segments[static_cast<char *>(ptr)] = size;
                state().supplied[device] += size;
                return ptr;
            },
            [&pool, device](void *ptr, size_t, int, cudaStream_t) {
                state().supplied[device] -= state().segments.extract(static_cast<char *>(ptr)).mapped();
                hooks->free_segment(ptr, pool.graphs);
                --pool.segments;
            });
    }
#endif

    static bool is_capturing(cudaStream_t stream) {
        cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
        if (stream)
            C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
        return status != cudaStreamCaptureStatusNone;
    }

    static void collect_later(int device) {
        if (!is_collection_queued_.exchange(true))
            hooks->collect_later(device, try_collect);
    }

    // True once no released pool is left.
    static int try_collect() {
        if (depth_)
            return false;
        WithoutGil without_gil;
        std::unique_lock guard(mutex_, std::try_to_lock);
        if (!guard || !may_collect())
            return false;
        is_collection_queued_ = false;
        try {
            collect({});
        } catch (const std::exception &) {
            // The context has failed. The program's next CUDA call says so, and this caller cannot.
        }
        return !has_released_pool() || is_collection_queued_.exchange(true);
    }

    static inline std::recursive_mutex mutex_;
    static inline thread_local int depth_;       // of Sections
    static inline thread_local Segment *offer_;  // while this thread allocates in `native`
    static inline std::atomic<size_t> scope_count_;
    static inline std::atomic<bool> is_in_use_;  // `native` has or had memory of its own
    static inline std::atomic<bool> is_stale_;   // it has done something without us since the last count
    static inline std::atomic<bool> is_collection_queued_;
    static inline bool was_started_;
};

} // namespace cymempool
