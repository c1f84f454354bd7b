// Logic, shifts and bit fields.

#include "Ops/Lanewise.h"
#include "Ops/Ops.h"

#include <algorithm>

using namespace emu;

static Bits shiftRight(const Modes &m, Bits value, Bits amount) {
  Bits fill = value & m.sign ? ~Bits{0} : 0;
  return (amount < 64 ? (m.extend(value) ^ fill) >> amount : 0) ^ fill;
}

static Bits shiftLeft(Bits value, Bits amount) {
  return amount < 64 ? value << amount : 0;
}

static Bits low32(Bits value) { return value & 0xFFFFFFFF; }

static bool decodeLogic(Statement &s) {
  if (s.opcode == "and")
    s.in.run = lanewise([](const Modes &, Bits a, Bits b) { return a & b; });
  else if (s.opcode == "or")
    s.in.run = lanewise([](const Modes &, Bits a, Bits b) { return a | b; });
  else if (s.opcode == "xor")
    s.in.run = lanewise([](const Modes &, Bits a, Bits b) { return a ^ b; });
  else if (s.opcode == "not")
    s.in.run = lanewise([](const Modes &, Bits a) { return ~a; });
  else
    return false;
  s.takeMainType("b32 pred b64 b16");
  s.uniformOperands(s.opcode == "not" ? 1 : 2);
  return true;
}

static void decodeLookUpTable(Statement &s) {
  s.takeMainType("b32");
  s.uniformOperands(3);
  s.in.modes.variant = s.immediate();
  s.in.run = lanewise([](const Modes &m, Bits a, Bits b, Bits c) {
    Bits result = 0;
    for (unsigned row = 0; row < 8; ++row)
      if (m.variant >> row & 1)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

static void decodeShift(Statement &s) {
  bool left = s.opcode == "shl";
  s.takeMainType(left ? "b32 b64 b16" : "u32 s32 b32 u64 s64 b64 u16 s16 b16");
  s.uniformOperands(1);
  s.source(b32Type);
  if (left)
    s.in.run = lanewise(
        [](const Modes &, Bits a, Bits b) { return shiftLeft(a, low32(b)); });
  else
    s.in.run = lanewise([](const Modes &m, Bits a, Bits b) {
      return shiftRight(m, a, low32(b));
    });
}

/// A bit count under .clamp, which sets `flag`, or under .wrap.
static Bits limitedCount(const Modes &m, Bits count) {
  return m.flag ? std::min<Bits>(low32(count), 32) : count & 31;
}

static void decodeFunnelShift(Statement &s) {
  s.takeMainType("b32");
  s.in.modes.variant = s.needOneOf("l r");
  s.in.modes.flag = s.needOneOf("wrap clamp");
  s.uniformOperands(3);
  s.in.run = lanewise([](const Modes &m, Bits a, Bits b, Bits c) {
    Bits both = b << 32 | low32(a), amount = limitedCount(m, c);
    return m.variant ? both >> amount : both << amount >> 32;
  });
}

static void decodePermute(Statement &s) {
  s.takeMainType("b32");
  s.uniformOperands(3);
  s.in.run = lanewise([](const Modes &, Bits a, Bits b, Bits c) {
    Bits both = b << 32 | low32(a), result = 0;
    for (unsigned i = 0; i < 4; ++i, c >>= 4) {
      Bits byte = both >> (c & 7) * 8 & 0xFF;
      result |= (c & 8 ? (byte >> 7) * 0xFF : byte) << i * 8;
    }
    return result;
  });
}

static bool decodeField(Statement &s) {
  if (s.opcode == "bfe") {
    s.takeMainType("u32 s32 u64 s64");
    s.uniformOperands(1);
    s.in.run = lanewise([](const Modes &m, Bits a, Bits start, Bits length) {
      Bits field = shiftRight(m, a, start & 0xFF),
           mask = lowBits(length & 0xFF);
      bool negative = m.sign && (field & (mask ^ mask >> 1));
      return negative ? field | ~mask : field & mask;
    });
  } else if (s.opcode == "bfi") {
    s.takeMainType("b32 b64");
    s.uniformOperands(2);
    s.in.run =
        lanewise([](const Modes &, Bits a, Bits b, Bits start, Bits length) {
          Bits mask = shiftLeft(lowBits(length & 0xFF), start & 0xFF);
          return (b & ~mask) | (shiftLeft(a, start & 0xFF) & mask);
        });
  } else if (s.opcode == "bmsk") {
    s.dest(s.takeMainType("b32"));
    s.in.modes.flag = s.needOneOf("wrap clamp");
    s.in.run = lanewise([](const Modes &m, Bits start, Bits length) {
      return lowBits(limitedCount(m, length)) << limitedCount(m, start);
    });
  } else {
    return false;
  }
  s.source(b32Type);
  s.source(b32Type);
  return true;
}

static bool decodeCount(Statement &s) {
  if (s.opcode == "popc") {
    s.in.run = lanewise(
        [](const Modes &m, Bits a) { return std::popcount(a & m.mask); });
  } else if (s.opcode == "clz") {
    s.in.run = lanewise([](const Modes &m, Bits a) {
      return m.type.bits - std::bit_width(a & m.mask);
    });
  } else if (s.opcode == "bfind") {
    s.in.modes.flag = s.take("shiftamt");
    s.in.run = lanewise([](const Modes &m, Bits a) {
      Bits width = std::bit_width((a & m.sign ? ~a : a) & m.mask);
      return m.flag && width ? m.type.bits - width : width - 1;
    });
  } else {
    return false;
  }
  s.dest(b32Type);
  s.source(s.takeMainType(s.opcode == "bfind" ? "u32 s32 u64 s64" : "b32 b64"));
  return true;
}

static void decodeReverse(Statement &s) {
  s.takeMainType("b32 b64");
  s.uniformOperands(1);
  s.in.run = lanewise([](const Modes &m, Bits a) {
    Bits result = 0;
    for (unsigned i = 0; i < m.type.bits; ++i)
      result = result << 1 | (a >> i & 1);
    return result;
  });
}

bool emu::decodeBitOp(Statement &s) {
  if (s.opcode == "shl" || s.opcode == "shr")
    decodeShift(s);
  else if (s.opcode == "shf")
    decodeFunnelShift(s);
  else if (s.opcode == "lop3")
    decodeLookUpTable(s);
  else if (s.opcode == "prmt")
    decodePermute(s);
  else if (s.opcode == "brev")
    decodeReverse(s);
  else
    return decodeLogic(s) || decodeField(s) || decodeCount(s);
  return true;
}
