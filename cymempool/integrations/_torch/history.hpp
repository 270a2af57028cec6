// What `torch.cuda.memory._record_memory_history` and trace trackers are told of the tensors in our pools.
// PyTorch's own allocator keeps the history of the private pools.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "releases.hpp"

namespace cymempool {

class History {
  public:
    using Context = std::shared_ptr<c10::GatheredContext>;
    using Entry = caching::TraceEntry;
    using When = caching::RecordContext;

    static inline thread_local std::vector<std::string> compile_contexts;
    static inline thread_local std::string user_metadata;

    static bool is_on() { return is_on_.load(std::memory_order_relaxed); }

    static void configure(bool enabled, caching::CreateContextFn recorder, size_t most, When when,
                          bool clear = false, const std::vector<std::string> &skipped = {}) {
        Locked self;
        if (enabled && !self->clock)
            self->clock.emplace();
        for (int device = 0; device < c10::cuda::device_count(); ++device) {
            Device &own = self->devices[device];
            if (!enabled || clear)
                own.entries.clear();
            if (enabled && !self->is_recording)
                own.pages = pages_of(device);
        }
        self->is_recording = enabled;
        self->most = std::max<size_t>(most, 1);
        self->skipped = {skipped.begin(), skipped.end()};
        if (!enabled)
            self->contexts.clear();
        if (recorder)
            recorder_ = recorder;
        when_ = enabled && recorder ? when : When::NEVER;
        is_on_ = enabled || !self->trackers.empty();
        if (!is_on_)
            self->pending.clear();
    }

    static void attach(caching::AllocatorTraceTracker tracker) {
        Locked self;
        self->trackers.push_back(std::move(tracker));
        is_on_ = true;
    }

    static void note_allocated(const cym_torch_block &block) {
        const Context context = gather(When::STATE);
        Locked self;
        self->complete_frees(&block);
        self->follow_pages(block.device, context, &block);
        if (context)
            self->contexts[block.address] = context;
        self->record(Entry::ALLOC, block, context);
    }

    // Before the free, so that the address cannot be in the history twice. `note_freed` follows.
    static void note_freeing(const cym_torch_block &block) {
        Context context = gather(When::ALL);
        Locked self;
        if (!context)
            context = self->context_of(block.address);
        self->record(Entry::FREE_REQUESTED, block, context);
        self->pending.push_back({block, context});
    }

    static void note_freed() { Locked()->complete_frees(nullptr); }

    static void note_failure(size_t size, const cym_torch_stream &stream, size_t device_free) {
        const Context context = gather(When::STATE);
        Locked self;
        self->follow_pages(stream.device, context, nullptr);
        self->record(Entry::OOM, {device_free, size, size, stream.handle, stream.device, 0}, context);
    }

    static void note_trim() {
        const Context context = gather(When::ALL);
        Locked self;
        self->complete_frees(nullptr);
        for (int device = 0; device < c10::cuda::device_count(); ++device)
            self->follow_pages(device, context, nullptr);
    }

    static Context context_of(const void *ptr) { return Locked()->context_of(reinterpret_cast<uintptr_t>(ptr)); }

    static std::unordered_map<uintptr_t, Context> contexts() { return Locked()->contexts; }

    // Puts a device's entries among those of PyTorch's allocator, in order of time.
    static void merge_into(std::vector<Entry> &entries, int device) {
        Locked self;
        if (!self->is_recording)
            return;
        self->complete_frees(nullptr);
        self->follow_pages(device, nullptr, nullptr);
        const auto to_nanoseconds = self->clock->makeConverter();
        const size_t theirs = entries.size();
        for (Entry entry : self->devices[device].entries) {
            entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
            entries.push_back(std::move(entry));
        }
        const auto is_earlier = [](const Entry &a, const Entry &b) { return a.time_.t_ < b.time_.t_; };
        std::inplace_merge(entries.begin(), entries.begin() + theirs, entries.end(), is_earlier);
        entries.erase(entries.begin(), entries.end() - std::min(entries.size(), self->most));
    }

  private:
    using Pages = std::map<uintptr_t, size_t>;

    struct Device {
        std::deque<Entry> entries;
        Pages pages; // as the entries have them
    };

    struct PendingFree {
        cym_torch_block block;
        Context context;
    };

    struct State {
        std::mutex mutex;
        bool is_recording = false;
        size_t most = 1;
        std::set<std::string> skipped;
        std::optional<c10::ApproximateClockToUnixTimeConverter> clock;
        std::map<int, Device> devices;
        std::unordered_map<uintptr_t, Context> contexts; // of the live tensors
        std::vector<PendingFree> pending;
        std::vector<caching::AllocatorTraceTracker> trackers;

        Context context_of(uintptr_t address) const {
            const auto found = contexts.find(address);
            return found == contexts.end() ? nullptr : found->second;
        }

        void record(Entry::Action action, const cym_torch_block &block, const Context &context) {
            static const char *const names[] = {"alloc",         "free_requested", "free_completed",
                                                "segment_alloc", "segment_free",   "segment_map",
                                                "segment_unmap", "snapshot",       "oom"};
            Entry entry = new_entry(action, block, when_ >= When::ALLOC ? context : nullptr);
            label(entry);
            for (const auto &tracker : trackers)
                tracker(entry);
            if (!is_recording || skipped.count(names[action]))
                return;
            auto &entries = devices[block.device].entries;
            entries.push_back(std::move(entry));
            while (entries.size() > most)
                entries.pop_front();
        }

        // `reused` is a new tensor, which proves that what it overlaps has been freed.
        void complete_frees(const cym_torch_block *reused) {
            std::erase_if(pending, [&](const PendingFree &free) {
                const cym_torch_block &block = free.block;
                const bool is_reused = reused && reused->address < block.address + block.size &&
                                       block.address < reused->address + reused->size;
                cym_torch_block found;
                if (!is_reused && hooks->find(reinterpret_cast<void *>(block.address), CYM_TORCH_PENDING, &found))
                    return false;
                record(Entry::FREE_COMPLETED, block, free.context);
                contexts.erase(block.address);
                return true;
            });
        }

        // Records how the pages have changed. For a new tensor, only if it lies outside the known ones.
        void follow_pages(int device, const Context &context, const cym_torch_block *tensor) {
            Pages &known = devices[device].pages;
            if (!is_recording || (tensor && covers(known, *tensor)))
                return;
            Pages present = pages_of(device);
            record_runs(Entry::SEGMENT_UNMAP, device, known, present, context);
            record_runs(Entry::SEGMENT_MAP, device, present, known, context);
            known = std::move(present);
        }

        // One entry for each run of addresses that is in `pages` and not in `others`.
        void record_runs(Entry::Action action, int device, const Pages &pages, const Pages &others,
                         const Context &context) {
            std::vector<cym_torch_block> runs;
            const auto add = [&](uintptr_t start, uintptr_t end) {
                if (start >= end)
                    return;
                if (runs.empty() || runs.back().address + runs.back().requested != start)
                    runs.push_back({start, 0, 0, nullptr, device, CYM_TORCH_PAGE});
                runs.back().requested += end - start;
            };
            for (const auto &[address, size] : pages) {
                uintptr_t reached = address;
                auto other = others.upper_bound(address);
                if (other != others.begin())
                    --other;
                for (; other != others.end() && other->first < address + size; ++other) {
                    add(reached, other->first);
                    reached = std::max<uintptr_t>(reached, other->first + other->second);
                }
                add(reached, address + size);
            }
            for (const auto &run : runs)
                record(action, run, context);
        }
    };

    // The hooks may wait for the GIL under the lock, so nobody waits for the lock holding the GIL.
    struct Locked {
        State *operator->() const { return &state(); }
        WithoutGil without_gil;
        std::lock_guard<std::mutex> guard{state().mutex};
    };

    // Never destroyed: tensors can outlive static objects.
    static State &state() {
        static State *const state = new State;
        return *state;
    }

    // It can take the GIL, so it is called under no lock.
    static Context gather(When level) { return when_ >= level ? recorder_.load()() : nullptr; }

    template <class Labelled> static void label(Labelled &entry) {
        if constexpr (requires { entry.compile_context_; })
            entry.compile_context_ = compile_contexts.empty() ? "N/A" : compile_contexts.back();
        if constexpr (requires { entry.user_metadata_; })
            entry.user_metadata_ = user_metadata;
    }

    static Pages pages_of(int device) {
        Pages pages;
        for (const cym_torch_block &page : list(hooks->list_pages, device))
            pages.emplace_hint(pages.end(), page.address, page.size);
        return pages;
    }

    static bool covers(const Pages &pages, const cym_torch_block &block) {
        auto page = pages.upper_bound(block.address);
        if (page == pages.begin())
            return false;
        uintptr_t reached = block.address;
        for (--page; page != pages.end() && page->first <= reached && reached < block.address + block.size; ++page)
            reached = std::max(reached, page->first + page->second);
        return reached >= block.address + block.size;
    }

    static inline std::atomic<bool> is_on_;
    static inline std::atomic<When> when_{When::NEVER};
    static inline std::atomic<caching::CreateContextFn> recorder_;
};

} // namespace cymempool
