// cvt, between every pair of integer and floating-point types.

#include "Ops/FloatModes.h"
#include "Ops/Lanewise.h"
#include "Ops/Ops.h"

using namespace emu;

static double roundToInteger(double value, Rounding rounding) {
  switch (rounding) {
  case Rounding::Zero:
    return std::trunc(value);
  case Rounding::Down:
    return std::floor(value);
  case Rounding::Up:
    return std::ceil(value);
  default:
    return std::nearbyint(value);
  }
}

/// In a conversion, .ftz applies to the f32 side only.
static double readSource(const Modes &m, Bits bits) {
  double value = decodeFloat(bits, m.from.format);
  return m.ftz && m.from.is(Format::F32) ? flushed(value, Format::F32) : value;
}

/// `flag` asks for an integral result.
static Bits floatToFloat(const Modes &m, Bits bits) {
  double value = readSource(m, bits);
  if (m.flag)
    value = roundToInteger(value, m.rounding);
  Bits result = encodeFloat(clamped(m, value), m.type.format, m.rounding);
  return m.ftz && m.type.is(Format::F32)
             ? encodeFloat(readFloat(m, result), Format::F32)
             : result;
}

/// The commonest of those, in a form that vectorises.
static Bits nearestBF16(Bits bits) {
  return std::isnan(asFloat(bits))
             ? 0x7FFF
             : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF;
}

static Bits floatToInteger(const Modes &m, Bits bits) {
  double value = roundToInteger(readSource(m, bits), m.rounding);
  if (std::isnan(value))
    return m.type.bits == 64 || m.from.is(Format::F64)
               ? m.extend(Bits{1} << (m.type.bits - 1))
               : 0;
  Bits largest = m.mask ^ m.sign;
  if (value >= static_cast<double>(largest))
    return largest;
  if (value <= -static_cast<double>(m.sign))
    return -m.sign;
  return value < 0 ? -static_cast<Bits>(-value) : static_cast<Bits>(value);
}

static Bits integerToFloat(const Modes &m, Bits bits) {
  bool negative = bits & m.from.signBit();
  Bits magnitude = negative ? -m.from.extend(bits) : m.from.extend(bits);
  // Keeps what a double would lose as one sticky bit, to avoid rounding twice.
  if (magnitude >> 53 && !m.type.is(Format::F64) && (magnitude & 0x7FF))
    magnitude = (magnitude & ~Bits{0x7FF}) | 0x800;
  auto value = static_cast<double>(magnitude);
  return encodeFloat(clamped(m, negative ? -value : value), m.type.format,
                     m.rounding);
}

static Bits saturate(const Modes &m, Bits bits) {
  Bits value = m.from.extend(bits);
  if (bits & m.from.signBit())
    return m.sign ? std::max(value, -m.sign) : 0;
  return std::min(value, m.mask ^ m.sign);
}

static Handler floatToFloatHandler(Statement &s) {
  Modes &m = s.in.modes;
  Type to = m.type;
  if (to.is(Format::TF32) && m.from.is(Format::F32) &&
      s.hasTarget(Target::Sm90)) {
    if (int rounding = s.takeOneOf("rn rz"); rounding >= 0) {
      m.rounding = static_cast<Rounding>(rounding);
      return lanewise(
          [](const Modes &m, Bits a) { return floatToFloat(m, a); });
    }
  }
  if (to.is(Format::TF32)) {
    s.require(m.from.is(Format::F32) && s.take("rna"),
              ".rna and an f32 source");
    return lanewise([](const Modes &, Bits a) -> Bits {
      return std::isnan(asFloat(a)) ? 0x7FFFE000 : (a + 0x1000) & ~lowBits(13);
    });
  }
  m.relu = to.isHalf() && m.from.is(Format::F32) && s.take("relu");
  if (to.is(Format::BF16) || m.from.is(Format::BF16))
    s.require(to.is(Format::F32) || m.from.is(Format::F32),
              "f32 opposite bf16");
  if (to.packed)
    s.require(m.from.is(Format::F32), "f32 sources");

  if (to.format == m.from.format) {
    int rounding = s.takeOneOf("rni rzi rmi rpi");
    m.flag = rounding >= 0;
    m.rounding = static_cast<Rounding>(std::max(rounding, 0));
  } else if (to.packed || to.bits < m.from.bits) {
    bool twoModes = to.packed || to.is(Format::BF16) || m.relu;
    m.rounding =
        static_cast<Rounding>(s.needOneOf(twoModes ? "rn rz" : "rn rz rm rp"));
  }
  if (to.packed && to.is(Format::BF16) && m.rounding == Rounding::Nearest &&
      !m.relu)
    return lanewise([](const Modes &, Bits a, Bits b) {
      return nearestBF16(a) << 16 | nearestBF16(b);
    });
  if (to.packed)
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return floatToFloat(m, a) << 16 | floatToFloat(m, b);
    });
  if (m.from.is(Format::BF16) && !m.ftz && !m.sat)
    return lanewise([](const Modes &, Bits a) { return a << 16; });
  return lanewise([](const Modes &m, Bits a) { return floatToFloat(m, a); });
}

bool emu::decodeConvertOp(Statement &s) {
  if (s.opcode != "cvt")
    return false;
  Modes &m = s.in.modes;
  Type to = s.takeMainType(
      "f32 u32 s32 u64 s64 u16 s16 u8 s8 f16 bf16 f64 f16x2 bf16x2 tf32");
  Type from = m.from =
      s.takeType("f32 u32 s32 u64 s64 u16 s16 u8 s8 f16 bf16 f64");
  m.sat = !to.packed && !to.is(Format::BF16) && !to.is(Format::TF32) &&
          s.take("sat");
  m.ftz = (to.is(Format::F32) || from.is(Format::F32)) && !to.packed &&
          !to.is(Format::TF32) && s.take("ftz");

  if (to.isFloat() && from.isFloat()) {
    s.in.run = floatToFloatHandler(s);
  } else if (to.isFloat()) {
    s.require(!to.packed && !to.is(Format::TF32) &&
                  (!to.is(Format::BF16) || s.hasTarget(Target::Sm90)),
              "f16, f32 or f64 opposite an integer");
    m.rounding = static_cast<Rounding>(
        s.needOneOf(to.is(Format::F64) ? "rn" : "rn rz rm rp"));
    s.in.run =
        lanewise([](const Modes &m, Bits a) { return integerToFloat(m, a); });
  } else if (from.isFloat()) {
    s.require(!from.is(Format::BF16) || s.hasTarget(Target::Sm90),
              "f16, f32 or f64 opposite an integer");
    m.rounding = static_cast<Rounding>(s.needOneOf("rni rzi rmi rpi"));
    s.in.run =
        lanewise([](const Modes &m, Bits a) { return floatToInteger(m, a); });
  } else if (m.sat) {
    s.in.run = lanewise([](const Modes &m, Bits a) { return saturate(m, a); });
  } else {
    s.in.run = lanewise(
        [](const Modes &m, Bits a) { return m.extend(m.from.extend(a)); });
  }
  s.dest(to, Width::AtLeast);
  s.source(from, Width::AtLeast);
  if (to.packed)
    s.source(from);
  return true;
}
