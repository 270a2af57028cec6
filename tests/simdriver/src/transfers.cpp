// The work that touches memory: copies, fills, and waiting for a value.
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "capture.h"
#include "pool.h"

using namespace sim;

namespace sim {
namespace {

// A copy from pageable memory returns without waiting for its stream only if it fits the staging buffer.
constexpr size_t kStagingSize = 2 * kMiB;

enum class Use { kCopyFrom, kCopyTo, kFill, kPoll };

bool may_touch(Region& region, const Context& context, Use use) {
  int needed = use == Use::kCopyFrom || use == Use::kPoll ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                          : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  switch (region.kind) {
    case Region::kMapping: return (region.access[context.device] & needed) == needed;
    case Region::kPooled: return (region.pool->access[context.device] & needed) == needed;
    case Region::kGraph: return region.location == context.device;
    case Region::kDevice:  // without peer access, a copy goes through the host
      return use == Use::kCopyFrom || use == Use::kCopyTo || region.location == context.device ||
             context.peers >> region.location & 1;
    default: return true;
  }
}

bool is_process_memory(uintptr_t address) {
  uintptr_t page = address - address % sysconf(_SC_PAGESIZE);
  return !AddressRange::any_contains(address) && (msync((void*)page, 1, MS_ASYNC) == 0 || errno != ENOMEM);
}

// The memory that one piece of queued work touches. Freeing or unmapping it meanwhile aborts.
class Span {
 public:
  static CUresult claim(uintptr_t address, size_t size, const Context& context, Use use, Ref<Span>& span) {
    span = std::make_shared<Span>();
    REQUIRE(address && address + size >= address);
    if (!region_at(address)) {
      bool is_copy = use == Use::kCopyFrom || use == Use::kCopyTo;
      REQUIRE(is_copy || AddressRange::any_contains(address));
      if (!is_process_memory(address)) die("work touches %p, which is unmapped or freed", (void*)address);
      return CUDA_SUCCESS;
    }
    for (uintptr_t end = address + size; address < end; address = span->regions_.back()->end()) {
      Ref<Region> region = region_at(address);
      if (!region && AddressRange::any_contains(address)) {
        die("work touches %p, which is unmapped or freed", (void*)address);
      }
      REQUIRE(region && may_touch(*region, context, use));
      REQUIRE(end <= region->end() || region->kind == Region::kMapping);
      REQUIRE(end <= region->end() || use != Use::kFill || !region->access[kHost]);
      ++region->touched;
      span->regions_.push_back(region);
    }
    return CUDA_SUCCESS;
  }

  ~Span() {
    for (const auto& region : regions_) --region->touched;
  }

  // Where the byte at `address` is kept. Shortens `size` to what follows it there without a break.
  char* locate(uintptr_t address, size_t& size) const {
    if (regions_.empty()) return (char*)address;
    auto ends_before = [&](const Ref<Region>& region) { return region->end() <= address; };
    const Region& region = **std::partition_point(regions_.begin(), regions_.end(), ends_before);
    if (region.state == Region::kPromised) {
      die("work touches %p without having waited for its allocation", (void*)address);
    }
    check_exporter_holds(region);
    size = std::min(size, region.end() - address);
    return region.bytes(address);
  }

 private:
  std::vector<Ref<Region>> regions_;
};

Recipe copy_recipe(const Ref<Context>& context, uintptr_t to, uintptr_t from, size_t size) {
  return [=](Work& work) {
    Ref<Span> target, source;
    TRY(Span::claim(to, size, *context, Use::kCopyTo, target));
    TRY(Span::claim(from, size, *context, Use::kCopyFrom, source));
    work = {Work::kDevice, [=](CUresult) {
              for (size_t done = 0, part; done < size; done += part) {
                part = size - done;
                char* destination = target->locate(to + done, part);
                const char* origin = source->locate(from + done, part);
                memmove(destination, origin, part);
              }
            }};
    return CUDA_SUCCESS;
  };
}

CUresult copy(uintptr_t to, uintptr_t from, size_t size, CUstream handle, bool blocking) {
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  if (!size) return CUDA_SUCCESS;
  if (stream->capture) return issue(stream, copy_recipe(stream->context, to, from, size));

  Work work;
  TRY(copy_recipe(stream->context, to, from, size)(work));
  bool from_pageable = !region_at(from);
  blocking = blocking || !region_at(to) || (from_pageable && size > kStagingSize);
  if (from_pageable && !blocking) {
    auto staged = std::make_shared<std::string>((const char*)from, size);
    TRY(copy_recipe(stream->context, to, (uintptr_t)staged->data(), size)(work));
    work.run = [staged, run = std::move(work.run)](CUresult error) { run(error); };
  }
  Mark done = submit(stream, std::move(work));
  if (!blocking) return CUDA_SUCCESS;
  TRY(wait_for({done}));
  return stream->context->error;
}

void repeat(char* bytes, size_t size, uint32_t pattern, size_t width) {
  if (width == 1) {
    memset(bytes, pattern, size);
    return;
  }
  memcpy(bytes, &pattern, width);
  for (size_t done = width; done < size; done *= 2) memcpy(bytes + done, bytes, std::min(done, size - done));
}

template <class Element>
CUresult fill(uintptr_t address, size_t pitch, Element value, size_t columns, size_t rows, CUstream handle) {
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  if (!columns || !rows) return CUDA_SUCCESS;
  size_t row_size, extent;
  REQUIRE(!__builtin_mul_overflow(columns, sizeof value, &row_size) && address % sizeof value == 0);
  REQUIRE(rows == 1 || (pitch >= row_size && pitch % sizeof value == 0));
  REQUIRE(!__builtin_mul_overflow(rows - 1, pitch, &extent) &&
          !__builtin_add_overflow(extent, row_size, &extent));
  return issue(stream, [=, context = stream->context](Work& work) {
    Ref<Span> span;
    TRY(Span::claim(address, extent, *context, Use::kFill, span));
    work = {Work::kDevice, [=](CUresult) {
              for (size_t row = 0; row < rows; ++row) {
                for (size_t done = 0, part; done < row_size; done += part) {
                  part = row_size - done;
                  char* bytes = span->locate(address + row * pitch + done, part);
                  repeat(bytes, part, value, sizeof value);
                }
              }
            }};
    return CUDA_SUCCESS;
  });
}

// The program writes the polled word with plain stores, as it may for a real device.
__attribute__((no_sanitize("thread"), noinline)) uint32_t peek(const char* word) {
  return *(const volatile uint32_t*)word;
}

bool satisfies(uint32_t found, uint32_t value, unsigned test) {
  switch (test) {
    case CU_STREAM_WAIT_VALUE_GEQ: return int32_t(found - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return found == value;
    case CU_STREAM_WAIT_VALUE_AND: return found & value;
    default: return ~(found | value);
  }
}

}  // namespace
}  // namespace sim

API cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER();
  return copy(to, from, size, stream, false);
}

API cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  ENTER();
  return copy(to, (uintptr_t)from, size, stream, false);
}

API cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER();
  return copy((uintptr_t)to, from, size, stream, false);
}

API cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER();
  return copy(to, from, size, stream, false);
}

API cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  ENTER();
  return copy(to, from, size, CU_STREAM_LEGACY, true);
}

API cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size) {
  ENTER();
  return copy(to, (uintptr_t)from, size, CU_STREAM_LEGACY, true);
}

API cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size) {
  ENTER();
  return copy((uintptr_t)to, from, size, CU_STREAM_LEGACY, true);
}

API cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  ENTER();
  return fill(address, 0, value, count, 1, stream);
}

API cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count, CUstream stream) {
  ENTER();
  return fill(address, 0, value, count, 1, stream);
}

API cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  ENTER();
  return fill(address, 0, value, count, 1, stream);
}

API cuMemsetD2D32Async(CUdeviceptr address, size_t pitch, unsigned value, size_t columns, size_t rows,
                       CUstream stream) {
  ENTER();
  return fill(address, pitch, value, columns, rows, stream);
}

API cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  ENTER();
  return fill(address, 0, value, 1, 1, stream);
}

API cuStreamWaitValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned test) {
  ENTER();
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  REQUIRE(address % sizeof value == 0 && test <= CU_STREAM_WAIT_VALUE_NOR);
  return issue(stream, [=, context = stream->context](Work& work) {
    Ref<Span> span;
    TRY(Span::claim(address, sizeof value, *context, Use::kPoll, span));
    work.kind = Work::kDevice;
    work.until = [=] {
      size_t size = sizeof value;
      return satisfies(peek(span->locate(address, size)), value, test);
    };
    return CUDA_SUCCESS;
  });
}
