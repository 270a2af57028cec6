// Which addresses of a pool are taken, and how much memory it reserves for them. Idle chunks serve any
// address, as the driver remaps them: a pool grows only when more chunks are in use than it has reserved.
#include <unistd.h>

#include "pool.h"

namespace sim {
namespace {

template <class Visit>
void for_each_chunk(size_t offset, size_t size, Visit visit) {
  for (size_t end = offset + size; offset < end;) {
    size_t part = std::min(end - offset, kChunk - offset % kChunk);
    visit(offset / kChunk, part);
    offset += part;
  }
}

std::array<size_t, 3> key_of(const PendingFree& block) {
  return {block.mark.stream->id, block.size, block.offset};
}

}  // namespace

Pool::~Pool() {
  if (!managed) refund(location, reserved);
  if (file >= 0) close(file);
}

CUresult Pool::reserve_addresses(size_t size) {
  TRY(AddressRange::reserve(size, kChunk, 0, range));
  pages = std::make_shared<Pages>(size, file);
  add_hole(0, size);
  return CUDA_SUCCESS;
}

void Pool::add_hole(size_t offset, size_t size) {
  holes_[offset] = size;
  holes_by_size_.insert({size, offset});
}

void Pool::remove_hole(size_t offset, size_t size) {
  holes_.erase(offset);
  holes_by_size_.erase({size, offset});
}

CUresult Pool::take_idle(size_t size, size_t& offset) {
  auto best = holes_by_size_.lower_bound({size, 0});
  if (best == holes_by_size_.end()) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t hole_size = best->first;
  offset = best->second;

  size_t needed = chunk_use_.size() * kChunk;
  for_each_chunk(offset, size, [&](size_t chunk, size_t) { needed += chunk_use_.count(chunk) ? 0 : kChunk; });
  if (needed > reserved) {
    if (limit && needed > limit) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!managed) TRY(charge(location, needed - reserved));
    reserved = needed;
    reserved_high = std::max(reserved_high, reserved);
  }
  for_each_chunk(offset, size, [&](size_t chunk, size_t part) {
    bool is_new = !chunk_use_.count(chunk) && !idle_chunks_.erase(chunk);
    if (is_new && is_host_accessible() &&
        expose(range->base + chunk * kChunk, kChunk, file, chunk * kChunk)) {
      die("cannot map host memory for a pool");
    }
    chunk_use_[chunk] += part;
  });
  remove_hole(offset, hole_size);
  if (hole_size > size) add_hole(offset + size, hole_size - size);
  return CUDA_SUCCESS;
}

// In order: what this stream has freed, idle memory, and what another stream has freed, by waiting for it.
CUresult Pool::take(size_t size, const Stream& stream, size_t& offset, Marks& after) {
  auto found = pending_.lower_bound({stream.id, size, 0});
  if (found == pending_.end() || found->first[0] != stream.id) {
    if (take_idle(size, offset) == CUDA_SUCCESS) return CUDA_SUCCESS;
    auto fits = [&](const auto& entry) { return entry.second->size >= size; };
    found = std::find_if(pending_.begin(), pending_.end(), fits);
    bool may_wait = reuse_policies[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES - 1];
    if (found == pending_.end() || !may_wait) return CUDA_ERROR_OUT_OF_MEMORY;
    after.push_back(found->second->mark);
  }
  Ref<PendingFree> block = found->second;
  pending_.erase(found);
  offset = block->offset;
  block->offset += size;
  block->size -= size;
  if (block->size) defer(block);
  return CUDA_SUCCESS;
}

void Pool::defer(const Ref<PendingFree>& block) { pending_[key_of(*block)] = block; }

void Pool::complete(const Ref<PendingFree>& block) {
  if (!block->size) return;
  pending_.erase(key_of(*block));
  give_back(block->offset, block->size);
}

void Pool::give_back(size_t offset, size_t size) {
  for_each_chunk(offset, size, [&](size_t chunk, size_t part) {
    if (chunk_use_[chunk] -= part) return;
    chunk_use_.erase(chunk);
    idle_chunks_.insert(chunk);
  });
  if (auto next = holes_.find(offset + size); next != holes_.end()) {
    size += next->second;
    remove_hole(next->first, next->second);
  }
  if (auto next = holes_.lower_bound(offset); next != holes_.begin()) {
    auto [start, length] = *std::prev(next);
    if (start + length == offset) {
      remove_hole(start, length);
      offset = start;
      size += length;
    }
  }
  add_hole(offset, size);
}

void Pool::trim_to(size_t keep) {
  if (keep >= reserved) return;
  size_t kept = std::max(round_up(keep, kChunk), chunk_use_.size() * kChunk);
  if (!managed) refund(location, reserved - kept);
  reserved = kept;
  while ((chunk_use_.size() + idle_chunks_.size()) * kChunk > reserved) {
    size_t chunk = *idle_chunks_.rbegin();
    idle_chunks_.erase(chunk);
    pages->discard(chunk * kChunk, kChunk);
    if (is_host_accessible()) conceal(range->base + chunk * kChunk, kChunk);
  }
}

}  // namespace sim
