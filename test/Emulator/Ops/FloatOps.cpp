// Floating-point arithmetic. The general path computes in double and rounds
// once; plain f32 has vectorised handlers. The .approx forms are computed
// exactly, so they are more accurate than on the hardware.

#include "Ops/FloatModes.h"
#include "Ops/Lanewise.h"
#include "Ops/Ops.h"

using namespace emu;

namespace {

/// a + b, rounded to odd, so that rounding again to a narrower format gives
/// the correctly rounded sum in every mode.
double sum(const Modes &m, double a, double b) {
  double result = a + b;
  if (m.type.format == Format::F64 || !std::isfinite(result))
    return result;
  if (result == 0 && m.rounding == Rounding::Down)
    return -(-a - b);
  double fromB = result - a, error = (a - (result - fromB)) + (b - fromB);
  if (error == 0 || (std::bit_cast<Bits>(result) & 1))
    return result;
  return std::nextafter(result, error * HUGE_VAL);
}

double fusedMultiplyAdd(const Modes &m, double a, double b, double c) {
  // The product of two narrower floats is exact in double.
  return m.type.format == Format::F64 ? std::fma(a, b, c) : sum(m, a * b, c);
}

/// `flag` is .NaN. Zeros are ordered by sign.
template <bool IsMax, typename T>
T extremum(const Modes &m, T a, T b) {
  if (a != a || b != b)
    return m.flag ? a + b : a != a ? b : a;
  if (a == b)
    return std::signbit(a) == IsMax ? b : a;
  return (a > b) == IsMax ? a : b;
}

/// `flag` is .approx, which multiplies by a reciprocal that underflows to zero.
template <typename T>
T divide(const Modes &m, T a, T b) {
  return m.flag && std::abs(b) > 0x1p126F ? a * std::copysign(T(0), b) : a / b;
}

using Function = double (*)(const Modes &, double, double, double);

enum class Precision : uint8_t {
  /// Takes no rounding modifier.
  Exact,
  /// Takes one, and rounds to nearest without it.
  Default,
  /// Needs one, or .approx where that is listed.
  Rounded,
  Approximate,
};

struct Operation {
  std::string_view opcode;
  unsigned sources;
  Precision precision;
  std::string_view types;
  Function function;
};

constexpr std::string_view allTypes = "f32 f64 f16 f16x2 bf16 bf16x2";
// Before sm_90, bf16 has fma but no add, sub or mul.
constexpr std::string_view ieeeTypes = "f32 f64 f16 f16x2";

constexpr Operation operations[] = {
    {"add", 2, Precision::Default, ieeeTypes,
     [](const Modes &m, double a, double b, double) { return sum(m, a, b); }},
    {"sub", 2, Precision::Default, ieeeTypes,
     [](const Modes &m, double a, double b, double) { return sum(m, a, -b); }},
    {"mul", 2, Precision::Default, ieeeTypes,
     [](const Modes &, double a, double b, double) { return a * b; }},
    {"fma", 3, Precision::Rounded, allTypes, fusedMultiplyAdd},
    {"mad", 3, Precision::Rounded, "f32 f64", fusedMultiplyAdd},
    {"div", 2, Precision::Rounded, "f32 f64",
     [](const Modes &m, double a, double b, double) {
       return divide(m, a, b);
     }},
    {"rcp", 1, Precision::Rounded, "f32 f64",
     [](const Modes &, double a, double, double) { return 1 / a; }},
    {"sqrt", 1, Precision::Rounded, "f32 f64",
     [](const Modes &, double a, double, double) { return std::sqrt(a); }},
    {"min", 2, Precision::Exact, allTypes,
     [](const Modes &m, double a, double b, double) {
       return extremum<false>(m, a, b);
     }},
    {"max", 2, Precision::Exact, allTypes,
     [](const Modes &m, double a, double b, double) {
       return extremum<true>(m, a, b);
     }},
    {"abs", 1, Precision::Exact, allTypes,
     [](const Modes &, double a, double, double) { return std::abs(a); }},
    {"neg", 1, Precision::Exact, allTypes,
     [](const Modes &, double a, double, double) { return -a; }},
    {"copysign", 2, Precision::Exact, "f32 f64",
     [](const Modes &, double a, double b, double) {
       return std::copysign(b, a);
     }},
    {"rsqrt", 1, Precision::Approximate, "f32 f64",
     [](const Modes &, double a, double, double) { return 1 / std::sqrt(a); }},
    {"ex2", 1, Precision::Approximate, "f32 f16 f16x2",
     [](const Modes &, double a, double, double) { return std::exp2(a); }},
    {"lg2", 1, Precision::Approximate, "f32",
     [](const Modes &, double a, double, double) { return std::log2(a); }},
    {"sin", 1, Precision::Approximate, "f32",
     [](const Modes &, double a, double, double) { return std::sin(a); }},
    {"cos", 1, Precision::Approximate, "f32",
     [](const Modes &, double a, double, double) { return std::cos(a); }},
    {"tanh", 1, Precision::Approximate, "f32 f16 f16x2",
     [](const Modes &, double a, double, double) { return std::tanh(a); }},
};

Bits evaluate(const Modes &m, Bits a, Bits b, Bits c) {
  Format format = m.type.format;
  double value = operations[m.variant].function(
      m, readFloat(m, a), readFloat(m, b), readFloat(m, c));
  Bits result = encodeFloat(clamped(m, value), format, m.rounding);
  return m.ftz ? encodeFloat(readFloat(m, result), format) : result;
}

void runGeneral(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    Bits a = warp[in.rows[1]][lane], b = warp[in.rows[2]][lane],
         c = warp[in.rows[3]][lane];
    Bits result = evaluate(in.modes, a, b, c);
    if (in.modes.type.packed)
      result |= evaluate(in.modes, a >> 16, b >> 16, c >> 16) << 16;
    warp[in.rows[0]][lane] = result;
  });
}

Handler plainF32Handler(std::string_view opcode) {
  if (opcode == "add")
    return lanewise([](const Modes &, Bits a, Bits b) {
      return fromFloat(asFloat(a) + asFloat(b));
    });
  if (opcode == "sub")
    return lanewise([](const Modes &, Bits a, Bits b) {
      return fromFloat(asFloat(a) - asFloat(b));
    });
  if (opcode == "mul")
    return lanewise([](const Modes &, Bits a, Bits b) {
      return fromFloat(asFloat(a) * asFloat(b));
    });
  if (opcode == "fma")
    return lanewise([](const Modes &, Bits a, Bits b, Bits c) {
      return fromFloat(std::fma(asFloat(a), asFloat(b), asFloat(c)));
    });
  if (opcode == "neg")
    return lanewise(
        [](const Modes &, Bits a) { return fromFloat(-asFloat(a)); });
  if (opcode == "max")
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return fromFloat(extremum<true>(m, asFloat(a), asFloat(b)));
    });
  return runGeneral;
}

/// Those that softmax and activations run on every element.
Handler flushingF32Handler(const Statement &s) {
  if (s.opcode == "ex2")
    return lanewise([](const Modes &, Bits a) {
      return fromFloat(flushed(std::exp2(asFloat(a))));
    });
  if (s.opcode == "div" && s.in.modes.flag)
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return fromFloat(
          flushed(divide(m, flushed(asFloat(a)), flushed(asFloat(b)))));
    });
  return runGeneral;
}

void takePrecision(Statement &s, Precision precision) {
  Modes &m = s.in.modes;
  bool single = m.type.is(Format::F32);
  if (precision == Precision::Exact)
    return;
  if (precision == Precision::Approximate) {
    s.needOneOf("approx");
    return;
  }
  if (single && findWord("div rcp sqrt", s.opcode) >= 0) {
    m.flag = s.take("approx");
    if (m.flag || (s.opcode == "div" && s.take("full")))
      return;
  }
  int rounding = s.takeOneOf(single ? "rn rz rm rp" : "rn");
  s.require(rounding >= 0 || precision == Precision::Default,
            "a rounding modifier");
  m.rounding = static_cast<Rounding>(std::max(rounding, 0));
}

} // namespace

bool emu::decodeFloatOp(Statement &s) {
  const Operation *operation = std::find_if(
      std::begin(operations), std::end(operations),
      [&](const Operation &other) { return other.opcode == s.opcode; });
  if (operation == std::end(operations) || !s.hasFloatType())
    return false;
  Modes &m = s.in.modes;
  bool widened = s.hasTarget(Target::Sm90) && operation->types == ieeeTypes;
  Type type = s.takeMainType(widened ? allTypes : operation->types);
  m.variant = operation - operations;
  takePrecision(s, operation->precision);
  if (type.is(Format::F32) || type.is(Format::F16)) {
    m.ftz = findWord("copysign tanh", s.opcode) < 0 && s.take("ftz");
    m.sat = findWord("add sub mul fma mad", s.opcode) >= 0 && s.take("sat");
  }
  m.relu = s.opcode == "fma" && type.isHalf() && s.take("relu");
  if ((s.opcode == "min" || s.opcode == "max") && !type.is(Format::F64))
    m.flag = s.take("NaN");

  s.uniformOperands(operation->sources);
  s.in.rows.resize(4, zeroRow);
  if (!type.is(Format::F32) || m.rounding != Rounding::Nearest || m.sat)
    s.in.run = runGeneral;
  else
    s.in.run = m.ftz ? flushingF32Handler(s) : plainF32Handler(s.opcode);
  return true;
}
