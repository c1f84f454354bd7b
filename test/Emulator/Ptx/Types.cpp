// Type names, and correctly rounded conversion to each floating-point format.

#include "Ptx/Types.h"

#include <algorithm>
#include <cmath>
#include <utility>

using namespace emu;

std::optional<Type> Type::parse(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> types[] = {
      {"b32", b32Type},
      {"b64", b64Type},
      {"b16", {Untyped, 16}},
      {"b8", {Untyped, 8}},
      {"s32", {Signed, 32}},
      {"s64", {Signed, 64}},
      {"s16", {Signed, 16}},
      {"s8", {Signed, 8}},
      {"u32", {Unsigned, 32}},
      {"u64", {Unsigned, 64}},
      {"u16", {Unsigned, 16}},
      {"u8", {Unsigned, 8}},
      {"f32", f32Type},
      {"f64", {Float, 64, Format::F64}},
      {"tf32", {Float, 32, Format::TF32}},
      {"f16", {Float, 16, Format::F16}},
      {"f16x2", {Float, 32, Format::F16, true}},
      {"bf16", {Float, 16, Format::BF16}},
      {"bf16x2", {Float, 32, Format::BF16, true}},
      {"pred", predType}};
  for (const auto &[spelling, type] : types)
    if (spelling == name)
      return type;
  return std::nullopt;
}

double emu::decodeFloat(Bits bits, Format format) {
  switch (format) {
  case Format::F16:
    return halfToFloat(bits);
  case Format::BF16:
    return asFloat(bits << 16);
  case Format::TF32:
    return asFloat(bits & ~lowBits(13));
  case Format::F32:
    return asFloat(bits);
  case Format::F64:
    break;
  }
  return std::bit_cast<double>(bits);
}

static Bits narrow(double value, int exponentBits, int fractionBits,
                   Rounding rounding) {
  if (std::isnan(value))
    return lowBits(exponentBits + fractionBits);
  bool negative = std::signbit(value);
  Bits sign = Bits{negative} << (exponentBits + fractionBits);
  Bits infinity = lowBits(exponentBits) << fractionBits;
  if (std::isinf(value) || value == 0)
    return sign | (value == 0 ? 0 : infinity);

  auto wide = std::bit_cast<Bits>(value);
  int bias = (1 << (exponentBits - 1)) - 1;
  int exponent = static_cast<int>(wide >> 52 & 0x7FF) - 1023 + bias;
  Bits significand = (wide & lowBits(52)) | Bits{1} << 52;
  int dropped = std::min(52 - fractionBits + std::max(1 - exponent, 0), 63);
  Bits rest = significand & lowBits(dropped), half = Bits{1} << (dropped - 1);
  // The leading one, and any carry from rounding, add to the exponent field.
  Bits result = (static_cast<Bits>(std::max(exponent - 1, 0)) << fractionBits) +
                (significand >> dropped);

  bool outwards = rounding == (negative ? Rounding::Down : Rounding::Up);
  bool nearest =
      rounding == Rounding::Nearest || rounding == Rounding::NearestAway;
  bool tieGoesUp = rounding == Rounding::NearestAway || (result & 1);
  if (nearest ? rest > half || (rest == half && tieGoesUp) : outwards && rest)
    ++result;
  return sign | std::min(result, nearest || outwards ? infinity : infinity - 1);
}

Bits emu::encodeFloat(double value, Format format, Rounding rounding) {
  switch (format) {
  case Format::F16:
    return narrow(value, 5, 10, rounding);
  case Format::BF16:
    return narrow(value, 8, 7, rounding);
  case Format::TF32:
    return narrow(value, 8, 10, rounding) << 13;
  case Format::F32:
    return rounding == Rounding::Nearest ? fromFloat(static_cast<float>(value))
                                         : narrow(value, 8, 23, rounding);
  case Format::F64:
    break;
  }
  return std::bit_cast<Bits>(value);
}
