// Routes a warp's accesses to the state spaces, checking their alignment.

#include "Machine/Request.h"

#include <cstring>

using namespace emu;

Request::Request(Warp &warp, const Instruction &in, Space space,
                 Access::Kind kind, unsigned bytes)
    : warp(warp), block(*warp.block), space(space), width(bytes) {
  access.kind = kind;
  access.usedBytes = kind == Access::Read ? in.usedBytes : 0xFFFF;
  access.warp = warp.index;
  access.line = in.line;
}

void Request::locate(const Address &address) {
  const Row &base = warp[address.base];
  for (unsigned lane = 0; lane < warpSize; ++lane)
    addresses[lane] = (base[lane] + address.offset) & address.mask;
}

inline Space Request::select(unsigned lane, unsigned bytes) {
  Space target = space;
  if (space == Space::Generic) {
    target = spaceOf(addresses[lane]);
    if (target != Space::Global)
      addresses[lane] &= lowBits(32);
    if (target == Space::Param && access.kind != Access::Read)
      fault(CUDA_ERROR_ILLEGAL_ADDRESS, lane, "parameters are read-only");
  }
  access.lane = lane;
  access.address = addresses[lane];
  sizes[lane] = access.bytes = bytes;
  if (access.address & (width - 1)) {
    constexpr std::string_view names[] = {"generic", "global", "shared",
                                          "local", "parameter"};
    access.refuse(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned",
                  names[static_cast<int>(target)]);
  }
  globalLanes |= LaneMask{target == Space::Global} << lane;
  sharedLanes |= LaneMask{target == Space::Shared} << lane;
  return target;
}

const uint8_t *Request::read(unsigned lane, unsigned bytes) {
  Space target = select(lane, bytes);
  if (target == Space::Shared)
    return block.shared.read(access);
  if (target == Space::Global)
    return block.global.access(access);
  if (target == Space::Local)
    return block.accessLocal(access);
  const std::vector<uint8_t> &parameters = block.launch.parameters;
  if (access.address >= parameters.size() ||
      access.address + bytes > parameters.size())
    access.refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds", "parameter");
  return &parameters[access.address];
}

void Request::write(unsigned lane, const uint8_t *value) {
  Space target = select(lane, width);
  if (target == Space::Shared)
    block.shared.write(access, value);
  else
    std::memcpy(target == Space::Global ? block.global.access(access)
                                        : block.accessLocal(access),
                value, width);
}

uint8_t *Request::update(unsigned lane) {
  Space target = select(lane, width);
  if (target == Space::Local)
    access.refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", "local");
  return target == Space::Shared ? block.shared.update(access)
                                 : block.global.access(access);
}

void Request::beginCopy(unsigned lane, const uint8_t *value) {
  select(lane, width);
  block.shared.beginCopy(access, value);
}

void Request::count() {
  KernelCounters &counters = block.counters;
  if (globalLanes)
    (access.kind == Access::Read ? counters.loads : counters.stores)
        .count(addresses, sizes, globalLanes);
  if (sharedLanes)
    counters.countShared(addresses, width, sharedLanes, access.line);
}
