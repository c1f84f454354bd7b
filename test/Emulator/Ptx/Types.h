// PTX's scalar types, and conversion between its floating-point formats.

#ifndef MOD_EMULATOR_PTX_TYPES_H
#define MOD_EMULATOR_PTX_TYPES_H

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>

namespace emu {

/// One thread's register. Bits above the register's width are unspecified, so
/// every reader truncates.
using Bits = uint64_t;

constexpr Bits lowBits(uint64_t count) {
  return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1;
}

enum class Format : uint8_t { F16, BF16, TF32, F32, F64 };

/// In the order of the modifiers .rn, .rz, .rm, .rp and .rna.
enum class Rounding : uint8_t { Nearest, Zero, Down, Up, NearestAway };

struct Type {
  enum Kind : uint8_t { Untyped, Unsigned, Signed, Float, Predicate };

  Kind kind = Untyped;
  uint8_t bits = 0;
  Format format = Format::F32;
  /// Two 16-bit floats in one register.
  bool packed = false;

  static std::optional<Type> parse(std::string_view name);

  bool isFloat() const { return kind == Float; }
  bool is(Format other) const { return isFloat() && format == other; }
  bool isHalf() const { return is(Format::F16) || is(Format::BF16); }
  unsigned bytes() const { return bits / 8U; }
  Bits mask() const { return lowBits(bits); }
  Bits signBit() const { return kind == Signed ? Bits{1} << (bits - 1) : 0; }

  /// Sign- or zero-extends the type's bits to 64.
  Bits extend(Bits value) const {
    return ((value & mask()) ^ signBit()) - signBit();
  }
};

constexpr Type predType{Type::Predicate, 1};
constexpr Type b32Type{Type::Untyped, 32};
constexpr Type b64Type{Type::Untyped, 64};
constexpr Type f32Type{Type::Float, 32};

inline float asFloat(Bits bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits));
}

/// Every NaN becomes the one that the hardware produces.
inline Bits fromFloat(float value) {
  return value != value ? 0x7FFFFFFF : std::bit_cast<uint32_t>(value);
}

inline float halfToFloat(Bits bits) {
  // Scaling rebiases the exponent, of subnormals too.
  auto magnitude = static_cast<uint32_t>(bits & 0x7FFF) << 13;
  uint32_t wide = magnitude >= 0x0F800000
                      ? magnitude | 0x7F800000
                      : std::bit_cast<uint32_t>(asFloat(magnitude) * 0x1p112F);
  return asFloat(wide | (bits & 0x8000) << 16);
}

/// Exact for every format.
double decodeFloat(Bits bits, Format format);

Bits encodeFloat(double value, Format format,
                 Rounding rounding = Rounding::Nearest);

} // namespace emu

#endif // MOD_EMULATOR_PTX_TYPES_H
