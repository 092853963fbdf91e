#include "memory/multicast_object.hpp"

#include "base/portable.hpp"

namespace braid::gpu {

bool MulticastObject::isSupported(const Context& context) {
  const Driver& table = driver();
  return table.cuMulticastGetGranularity != nullptr && table.cuMulticastCreate != nullptr &&
         table.cuMulticastAddDevice != nullptr && table.cuMulticastBindMem != nullptr &&
         table.cuMulticastUnbind != nullptr && context.hasFeature(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED);
}

MulticastObject::MulticastObject(const Context& context, std::shared_ptr<std::byte> block, int ranks,
                                 HandleKind handles, std::shared_ptr<AddressPool> pool)
    : context_(context), block_(std::move(block)), handles_(handles), pool_(std::move(pool)) {
  const SetupScope scope(context_);
  CUdeviceptr start = 0;
  check(driver().cuMemGetAddressRange(&start, &bytes_, reinterpret_cast<CUdeviceptr>(own())), "measure the memory");
  properties_.numDevices = ranks;
  properties_.handleTypes =
      handles == HandleKind::fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

MulticastObject::~MulticastObject() {
  addresses_.reset();
  if (isBound_ && object_) driver().cuMulticastUnbind(object_->handle(), context_.ordinal, 0, bytes_);
}

void MulticastObject::sizeFor(size_t mostBytes) {
  properties_.size = mostBytes;
  check(driver().cuMulticastGetGranularity(&granularity_, &properties_, CU_MULTICAST_GRANULARITY_RECOMMENDED),
        "read the page size of multicast objects");
  properties_.size = roundUp(mostBytes, granularity_);
}

MemoryHandle MulticastObject::create(size_t mostBytes) {
  const SetupScope scope(context_);
  sizeFor(mostBytes);
  return object_.emplace(properties_).share(handles_);
}

void MulticastObject::join(const MemoryHandle& object, size_t mostBytes) {
  const SetupScope scope(context_);
  sizeFor(mostBytes);
  const Allocation& joined = object_ ? *object_ : object_.emplace(object);
  check(driver().cuMulticastAddDevice(joined.handle(), context_.ordinal), "add the GPU to a multicast object");
}

void MulticastObject::bind() {
  if (!object_) fail(ncclInternalError, "a multicast object is bound before it is joined");
  const SetupScope scope(context_);
  check(driver().cuMulticastBindMem(object_->handle(), 0, Allocation(own()).handle(), 0, bytes_, 0),
        "bind memory to a multicast object");
  isBound_ = true;
  if (!addresses_) {
    addresses_ = pool_ ? pool_->take(properties_.size, granularity_)
                       : std::make_unique<AddressRange>(properties_.size, granularity_);
  }
  addresses_->map(0, *object_, properties_.size, context_.ordinal);
}

void MulticastObject::release() {
  if (addresses_) addresses_->unmapAll();
  if (std::exchange(isBound_, false) && object_)
    check(driver().cuMulticastUnbind(object_->handle(), context_.ordinal, 0, bytes_), "unbind multicast memory");
  object_.reset();
  releaseMemory(block_);
}

}  // namespace braid::gpu
