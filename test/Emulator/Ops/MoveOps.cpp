// Moves, address-space casts, comparisons and selection.

#include "Ops/FloatModes.h"
#include "Ops/Lanewise.h"
#include "Ops/Ops.h"

using namespace emu;

static constexpr std::string_view registerTypes =
    "b32 u32 s32 f32 b64 u64 s64 f64 b16 u16 s16";

static void runPack(Warp &warp, const Instruction &in, LaneMask lanes) {
  Type part = in.modes.from;
  Row result = {};
  for (size_t i = 1; i < in.rows.size(); ++i)
    for (unsigned lane = 0; lane < warpSize; ++lane)
      result[lane] |= (warp[in.rows[i]][lane] & part.mask())
                      << (i - 1) * part.bits;
  warp.write(in.rows[0], result, lanes);
}

static void runUnpack(Warp &warp, const Instruction &in, LaneMask lanes) {
  Row rest = warp[in.rows.back()];
  for (size_t i = 0; i + 1 < in.rows.size(); ++i) {
    warp.write(in.rows[i], rest, lanes);
    for (Bits &value : rest)
      value >>= in.modes.from.bits % 64;
  }
}

static void decodeMove(Statement &s) {
  Type type = s.take("pred") ? predType : s.takeType(registerTypes);
  auto takeParts = [&] {
    size_t count = s.peek().elements.size();
    s.require(type.kind == Type::Untyped &&
                  (count == 1 || count == 2 || count == 4) &&
                  count <= type.bytes(),
              "an untyped move of 2 or 4 parts");
    s.in.modes.from = {Type::Untyped, static_cast<uint8_t>(type.bits / count)};
    return count;
  };
  if (s.peek().kind == Operand::Vector) {
    size_t count = takeParts();
    s.destVector(s.in.modes.from, count);
    s.source(type);
    s.in.run = runUnpack;
    return;
  }
  s.dest(type);
  if (s.peek().kind == Operand::Vector) {
    size_t count = takeParts();
    s.sourceVector(s.in.modes.from, count);
    s.in.run = runPack;
    return;
  }
  s.source(type);
  s.in.copiesRegister = true;
  s.in.run = lanewise([](const Modes &, Bits a) { return a; });
}

static void decodeAddressCast(Statement &s) {
  constexpr Bits windows[] = {
      0, 0, sharedWindow, sharedWindow, localWindow, paramWindow, sharedWindow};
  bool toSpace = s.take("to");
  Bits window = windows[s.needOneOf(
      s.hasTarget(Target::Sm90)
          ? "global const shared shared::cta local param shared::cluster"
          : "global const shared shared::cta local param")];
  s.takeMainType("u64");
  s.uniformOperands(1);
  s.constant(toSpace ? -window : window);
  s.in.run = lanewise([](const Modes &, Bits a, Bits b) { return a + b; });
}

namespace {
/// A comparison is the set of outcomes for which it holds, in `variant`. The
/// bits above say how it combines with a predicate, which `flag` negates.
enum Outcome : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };
enum Combiner : uint8_t { Or = 0, And = 16, Xor = 32 };
} // namespace

static Bits combine(const Modes &m, Bits holds, Bits predicate) {
  predicate ^= m.flag;
  return m.variant & And   ? holds & predicate
         : m.variant & Xor ? holds ^ predicate
                           : holds | predicate;
}

static bool compareIntegers(const Modes &m, Bits a, Bits b) {
  a = m.ordered(a);
  b = m.ordered(b);
  return m.variant & (a < b ? Less : a == b ? Equal : Greater);
}

static bool compareFloats(const Modes &m, Bits a, Bits b) {
  double x = readFloat(m, a), y = readFloat(m, b);
  return m.variant & (x < y    ? Less
                      : x == y ? Equal
                      : x > y  ? Greater
                               : Unordered);
}

/// The second result is the comparison of the upper halves for a packed type,
/// and otherwise the opposite of the first.
static void runCompare(Warp &warp, const Instruction &in, LaneMask lanes) {
  const Modes &m = in.modes;
  forEachLane(lanes, [&](unsigned lane) {
    Bits a = warp[in.rows[2]][lane], b = warp[in.rows[3]][lane],
         c = warp[in.rows[4]][lane];
    bool first =
        m.type.isFloat() ? compareFloats(m, a, b) : compareIntegers(m, a, b);
    bool second = m.type.packed ? compareFloats(m, a >> 16, b >> 16) : !first;
    warp[in.rows[0]][lane] = combine(m, first, c);
    warp[in.rows[1]][lane] = combine(m, second, c);
  });
}

static void decodeCompare(Statement &s) {
  Modes &m = s.in.modes;
  Type type = s.takeMainType(
      concat("s32 u32 b32 f32 s64 u64 b64 f64 s16 u16 b16 f16 f16x2",
             s.hasTarget(Target::Sm90) ? " bf16 bf16x2" : ""));
  // Each name stands at the position of its outcome set, less one.
  if (type.isFloat())
    m.variant =
        1 + s.needOneOf("lt eq le gt ne ge num nan ltu equ leu gtu neu geu");
  else if (type.kind == Type::Untyped)
    m.variant = s.needOneOf("eq ne") ? Less | Greater : Equal;
  else
    m.variant = 1 + s.needOneOf(type.kind == Type::Signed
                                    ? "lt eq le gt ne ge"
                                    : "lt eq le gt ne ge lo eq ls hi ne hs") %
                        6;
  m.ftz = (type.is(Format::F32) || type.is(Format::F16)) && s.take("ftz");

  s.destAndPredicate(predType);
  s.source(type);
  s.source(type);
  if (int combiner = s.takeOneOf("or and xor"); combiner >= 0) {
    m.variant |= combiner * And;
    m.flag = s.negatablePredicate();
  } else {
    s.constant(0);
  }
  s.in.run = runCompare;
  if (!type.isFloat() && s.in.rows[1] == sinkRow && m.variant < And &&
      !m.flag && s.in.rows[4] == zeroRow) {
    s.in.rows.erase(s.in.rows.begin() + 1);
    s.in.run = lanewise([](const Modes &m, Bits a, Bits b) {
      return compareIntegers(m, a, b);
    });
  }
}

static void decodeClassify(Statement &s) {
  s.in.modes.variant = s.needOneOf("finite infinite number notanumber");
  s.dest(predType);
  s.source(s.takeMainType("f32 f64"));
  s.in.run = lanewise([](const Modes &m, Bits a) {
    double value = readFloat(m, a);
    const bool classes[] = {std::isfinite(value), std::isinf(value),
                            !std::isnan(value), std::isnan(value)};
    return classes[m.variant];
  });
}

bool emu::decodeMoveOp(Statement &s) {
  if (s.opcode == "mov") {
    decodeMove(s);
  } else if (s.opcode == "cvta") {
    decodeAddressCast(s);
  } else if (s.opcode == "setp") {
    decodeCompare(s);
  } else if (s.opcode == "testp") {
    decodeClassify(s);
  } else if (s.opcode == "selp") {
    s.takeMainType(registerTypes);
    s.uniformOperands(2);
    s.source(predType);
    s.in.run = lanewise(
        [](const Modes &, Bits a, Bits b, Bits c) { return c & 1 ? a : b; });
  } else {
    return false;
  }
  return true;
}
