// Integer arithmetic.

#include "Ops/Lanewise.h"
#include "Ops/Ops.h"

using namespace emu;

static constexpr std::string_view integerTypes = "s32 s64 s16 u32 u64 u16";

static int64_t asSigned(const Modes &m, Bits value) {
  return static_cast<int64_t>(m.extend(value));
}

static Bits highProduct(const Modes &m, Bits a, Bits b) {
  using Wide = unsigned __int128;
  auto widen = [&](Bits value) {
    return m.sign ? static_cast<Wide>(asSigned(m, value))
                  : Wide{value & m.mask};
  };
  return static_cast<Bits>(widen(a) * widen(b) >> m.type.bits);
}

/// `mul` is `mad` with zero as the addend.
static void decodeProduct(Statement &s) {
  enum Part : uint8_t { Low, High, Wide };
  Type type = s.takeMainType(integerTypes), result = type;
  unsigned part = s.needOneOf("lo hi wide");
  if (part == Wide) {
    s.require(type.bits < 64, "a type of 16 or 32 bits");
    result.bits *= 2;
  }
  s.dest(result);
  s.source(type);
  s.source(type);
  if (s.opcode == "mad")
    s.source(result);
  else
    s.constant(0);
  if (part == High)
    s.in.run = lanewise([](const Modes &m, Bits a, Bits b, Bits c) {
      return highProduct(m, a, b) + c;
    });
  else
    s.in.run = lanewise([](const Modes &m, Bits a, Bits b, Bits c) {
      return m.extend(a) * m.extend(b) + c;
    });
}

/// Division by zero is unspecified, and gives all ones on the hardware.
static Bits quotient(const Modes &m, Bits a, Bits b) {
  if (!(b & m.mask))
    return ~Bits{0};
  if (!m.sign)
    return (a & m.mask) / (b & m.mask);
  return asSigned(m, b) == -1 ? -a : asSigned(m, a) / asSigned(m, b);
}

static Handler binaryHandler(std::string_view opcode) {
  if (opcode == "add")
    return lanewise([](const Modes &, Bits a, Bits b) { return a + b; });
  if (opcode == "sub")
    return lanewise([](const Modes &, Bits a, Bits b) { return a - b; });
  if (opcode == "min")
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return m.ordered(a) < m.ordered(b) ? a : b;
    });
  if (opcode == "max")
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return m.ordered(a) > m.ordered(b) ? a : b;
    });
  if (opcode == "div")
    return lanewise(
        [](const Modes &m, Bits a, Bits b) { return quotient(m, a, b); });
  if (opcode == "rem")
    return lanewise([](const Modes &m, Bits a, Bits b) {
      return a - quotient(m, a, b) * b;
    });
  return nullptr;
}

static void decodeDotProduct(Statement &s) {
  s.takeMainType("s32 u32");
  s.in.modes.from = s.takeType("s32 u32");
  s.uniformOperands(3);
  s.in.run = lanewise([](const Modes &m, Bits a, Bits b, Bits c) {
    Type left{m.type.kind, 8}, right{m.from.kind, 8};
    for (unsigned shift = 0; shift < 32; shift += 8)
      c += left.extend(a >> shift) * right.extend(b >> shift);
    return c;
  });
}

bool emu::decodeIntegerOp(Statement &s) {
  if (Handler handler = binaryHandler(s.opcode)) {
    s.takeMainType(integerTypes);
    s.uniformOperands(2);
    s.in.run = handler;
  } else if (s.opcode == "mul" || s.opcode == "mad") {
    decodeProduct(s);
  } else if (s.opcode == "neg" || s.opcode == "abs") {
    s.takeMainType("s16 s32 s64");
    s.uniformOperands(1);
    s.in.modes.flag = s.opcode == "neg";
    s.in.run = lanewise(
        [](const Modes &m, Bits a) { return m.flag || (a & m.sign) ? -a : a; });
  } else if (s.opcode == "dp4a") {
    decodeDotProduct(s);
  } else {
    return false;
  }
  return true;
}
