// One warp's memory instruction: resolves each lane's address, sends it to the
// right state space and counts the traffic.

#ifndef MOD_EMULATOR_MACHINE_REQUEST_H
#define MOD_EMULATOR_MACHINE_REQUEST_H

#include "Machine/Block.h"

namespace emu {

class Request {
public:
  Request(Warp &warp, const Instruction &in, Space space, Access::Kind kind,
          unsigned bytes);

  /// The addresses are copied, so a load may overwrite its own base register.
  void locate(const Address &address);

  const uint8_t *read(unsigned lane) { return read(lane, width); }
  /// Reads only the first `bytes`.
  const uint8_t *read(unsigned lane, unsigned bytes);
  void write(unsigned lane, const uint8_t *value);
  uint8_t *update(unsigned lane);
  void beginCopy(unsigned lane, const uint8_t *value);

  /// Adds the lanes served so far to the counters.
  void count();

  Row addresses;
  Access access;

private:
  /// Points `access` at a lane, and returns the space that it falls in.
  Space select(unsigned lane, unsigned bytes);

  Warp &warp;
  Block &block;
  Space space;
  unsigned width;
  Row sizes;
  LaneMask globalLanes = 0, sharedLanes = 0;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_REQUEST_H
