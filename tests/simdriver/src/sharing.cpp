// Sharing a pool with another process. Its file holds the pool's bytes, then a serial number for each
// block position (0 unless the block there is exported and live), then a description of the pool.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "capture.h"
#include "pool.h"

using namespace sim;

namespace sim {
namespace {

constexpr uint64_t kMagic = 0x6c6f6f706d697321;

struct Trailer {
  uint64_t magic;
  size_t size;
  CUmemPoolProps properties;
  int bus;  // names the device, whose ordinal differs between processes; 0 for the host
};

int bus_of(int device) {
  return device == kHost ? 0 : device_attribute(device, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
}

struct Ticket {
  uint64_t file_id;
  size_t offset;
  size_t size;
  uint64_t serial;
};
static_assert(sizeof(Ticket) <= sizeof(CUmemPoolPtrExportData));

size_t serial_position(size_t pool_size, size_t offset) {
  return pool_size + offset / kBlockAlignment * sizeof(uint64_t);
}

uint64_t read_serial(const Pool& pool, size_t offset) {
  uint64_t serial;
  ssize_t count = pread(pool.file, &serial, sizeof serial, serial_position(pool.range->size, offset));
  return count == sizeof serial ? serial : 0;
}

void write_serial(const Region& block, uint64_t serial) {
  size_t position = serial_position(block.pool->range->size, block.page_offset);
  if (pwrite(block.pool->file, &serial, sizeof serial, position) < 0) die("cannot write to a pool's file");
}

struct stat status_of(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status;
}

}  // namespace

CUresult create_shared_file(Pool& pool, size_t size) {
  pool.file = memfd_create("simulated pool", MFD_CLOEXEC);
  Trailer trailer{kMagic, size, pool.properties, bus_of(pool.location)};
  bool written = pwrite(pool.file, &trailer, sizeof trailer, serial_position(size, size)) == sizeof trailer;
  return written ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

void check_exporter_holds(const Region& block) {
  if (block.pool && block.pool->imported &&
      read_serial(*block.pool, block.page_offset) != block.export_serial) {
    die("the exporter freed the memory imported at %p before its importer did", (void*)block.base);
  }
}

void withdraw_export(const Region& block) {
  if (block.export_serial) write_serial(block, 0);
}

}  // namespace sim

API cuMemPoolExportToShareableHandle(void* shared, CUmemoryPool handle, CUmemAllocationHandleType type,
                                     unsigned long long flags) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(shared && !flags && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  REQUIRE(pool->file >= 0 && !pool->imported);
  int file = fcntl(pool->file, F_DUPFD_CLOEXEC, 0);
  if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *static_cast<int*>(shared) = file;
  pool->exported = true;
  return CUDA_SUCCESS;
}

API cuMemPoolImportFromShareableHandle(CUmemoryPool* handle, void* shared, CUmemAllocationHandleType type,
                                       unsigned long long flags) {
  ENTER();
  TRY(refuse_if_unsafe());
  REQUIRE(handle && !flags && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  int file = (intptr_t)shared;
  Trailer trailer;
  off_t position = status_of(file).st_size - off_t{sizeof trailer};
  REQUIRE(pread(file, &trailer, sizeof trailer, position) == sizeof trailer && trailer.magic == kMagic);
  if (trailer.bus) {
    int& device = trailer.properties.location.id = 0;
    while (check_device(device) == CUDA_SUCCESS && bus_of(device) != trailer.bus) ++device;
  }

  auto pool = std::make_shared<Pool>();
  TRY(describe_pool(trailer.properties, *pool));
  pool->imported = true;
  pool->file = fcntl(file, F_DUPFD_CLOEXEC, 0);
  if (pool->file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  TRY(pool->reserve_addresses(trailer.size));
  if (pool->is_host_accessible()) TRY(expose(pool->range->base, trailer.size, pool->file));
  *handle = pool->handle = pools.add(pool);
  return CUDA_SUCCESS;
}

API cuMemPoolExportPointer(CUmemPoolPtrExportData* data, CUdeviceptr pointer) {
  ENTER();
  TRY(refuse_if_unsafe());
  Ref<Region> block = region_at(pointer);
  REQUIRE(data && block && block->base == pointer && block->pool);
  REQUIRE(block->pool->exported);
  write_serial(*block, block->export_serial = block->id);
  Ticket ticket{status_of(block->pool->file).st_ino, block->page_offset, block->size, block->export_serial};
  *data = {};
  memcpy(data, &ticket, sizeof ticket);
  return CUDA_SUCCESS;
}

API cuMemPoolImportPointer(CUdeviceptr* pointer, CUmemoryPool handle, CUmemPoolPtrExportData* data) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(pointer && data && pool->imported);
  Ticket ticket;
  memcpy(&ticket, data, sizeof ticket);
  REQUIRE(ticket.file_id == status_of(pool->file).st_ino && ticket.offset < pool->range->size);
  REQUIRE(ticket.serial && ticket.serial == read_serial(*pool, ticket.offset));
  if (Ref<Region> earlier = region_at(pool->range->base + ticket.offset)) {
    check_exporter_holds(*earlier);
    return CUDA_ERROR_ALREADY_MAPPED;
  }
  Ref<Region> block = add_block(pool, ticket.offset, ticket.size);
  block->export_serial = ticket.serial;
  *pointer = block->base;
  return CUDA_SUCCESS;
}
