// The floating-point modifiers that several families share.

#ifndef MOD_EMULATOR_OPS_FLOATMODES_H
#define MOD_EMULATOR_OPS_FLOATMODES_H

#include "Ptx/Kernel.h"

#include <algorithm>
#include <cmath>

namespace emu {

/// Turns the subnormals of `format` into zeros.
template <typename T>
T flushed(T value, Format format = Format::F32) {
  T smallest = format == Format::F16 ? 0x1p-14 : 0x1p-126;
  return std::abs(value) < smallest ? std::copysign(T(0), value) : value;
}

/// Applies .sat or .relu.
inline double clamped(const Modes &m, double value) {
  if (m.sat)
    return value > 0 ? std::min(value, 1.0) : 0.0;
  return m.relu && value <= 0 ? 0.0 : value;
}

/// Reads one element of `m.type`, applying .ftz.
inline double readFloat(const Modes &m, Bits bits) {
  double value = decodeFloat(bits, m.type.format);
  return m.ftz ? flushed(value, m.type.format) : value;
}

} // namespace emu

#endif // MOD_EMULATOR_OPS_FLOATMODES_H
