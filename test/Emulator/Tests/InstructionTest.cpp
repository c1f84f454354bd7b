// Results of the instructions and corner cases that compiled C++ does not
// reach; CompiledTest.cpp covers the rest.

#include "Harness.h"

#include <bit>
#include <functional>

namespace {

class Instruction : public Harness {
protected:
  using Cases = std::initializer_list<std::pair<const char *, uint32_t>>;

  /// Each body leaves its result in %r0.
  void expectResults(Cases cases) {
    for (auto [body, expected] : cases)
      expectLanes(body, [&](uint32_t) { return expected; }, 1);
  }

  void expectLanes(const std::string &body,
                   const std::function<uint32_t(uint32_t)> &expected,
                   unsigned threads = 32) {
    SCOPED_TRACE(body);
    ASSERT_TRUE(passes(
        run(body + "st.global.b32 [%outT], %r0;", {.threads = threads})));
    std::vector<uint32_t> values = output(threads);
    for (uint32_t thread = 0; thread < threads; ++thread)
      ASSERT_EQ(values[thread], expected(thread)) << "thread " << thread;
  }
};

TEST_F(Instruction, Bits) {
  expectResults({
      {"prmt.b32 %r0, 0x33221100, 0x7766F544, 0xD540;", 0xFFF54400},
      {"lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xCA;", 0xCA},
      {"bfe.s32 %r0, 0x0F00, 8, 4;", 0xFFFFFFFF},
      {"bfe.s32 %r0, 0x0F00, 8, 0;", 0},
      {"bfe.s32 %r0, 0x80000000, 40, 4;", 0xFFFFFFFF},
      {"bfe.u32 %r0, -1, 28, 8;", 15},
      {"bfi.b32 %r0, 0x1AB, -1, 8, 8;", 0xFFFFABFF},
      {"bmsk.clamp.b32 %r0, 4, 40;", 0xFFFFFFF0},
      {"bfind.s32 %r0, -9;", 3},
      {"bfind.shiftamt.u32 %r0, 8;", 28},
      {"bfind.u32 %r0, 0;", 0xFFFFFFFF},
      {"shl.b32 %r0, 1, 64;", 0},
      {"shr.s32 %r0, -8, 100;", 0xFFFFFFFF},
      {"shf.r.clamp.b32 %r0, 1, 2, 33;", 2},
      {"shf.l.wrap.b32 %r0, 0x80000000, 2, 33;", 5},
      {"div.s32 %r0, 0x80000000, -1;", 0x80000000},
      {"dp4a.s32.u32 %r0, 0xFF02, 0xFF03, 1;", static_cast<uint32_t>(7 - 255)},
      {"mov.b32 {%h0, %h1}, 0x12345678; mov.b32 %r0, {%h1, %h0};", 0x56781234},
      {"ld.const.b32 %r1, [table+8]; ld.const.b32 %r2, [table+12]; add.s32 "
       "%r0, %r1, %r2;",
       7},
  });
}

TEST_F(Instruction, Rounding) {
  expectResults({
      {"add.rp.f32 %r0, 0f3F800000, 0f00000001;", 0x3F800001},
      {"add.rz.f32 %r0, 0f3F800000, 0f80000001;", 0x3F7FFFFF},
      {"sub.rm.f32 %r0, 1.0, 1.0;", 0x80000000},
      {"mul.rz.f32 %r0, 0f7F000000, 4.0;", 0x7F7FFFFF},
      {"fma.rm.f32 %r0, 0f00000001, 0f80000001, 1.0;", 0x3F7FFFFF},
      {"mul.ftz.f32 %r0, 0f00800000, -0.5;", 0x80000000},
      {"add.sat.f32 %r0, 0.75, 0.5;", 0x3F800000},
      {"cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3F802000},
      {"cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82},
      {"cvt.rz.bf16x2.f32 %r0, 0f3F80FFFF, 0f7FC00000;", 0x3F807FFF},
      {"cvt.rn.f16x2.f32 %r0, 65520.0, 0f33000001;", 0x7C000001},
      {"cvt.rn.relu.f16x2.f32 %r0, -1.0, 1.0;", 0x00003C00},
      {"cvt.rm.f16.f32 %h0, 0f80000001; cvt.u32.u16 %r0, %h0;", 0x8001},
      {"cvt.rp.f32.s32 %r0, 16777217;", 0x4B800001},
      {"cvt.rn.f32.u64 %r0, 0x8000008000000001;", 0x5F000001},
      {"cvt.rni.s32.f32 %r0, 2.5;", 2},
      {"cvt.rmi.s32.f32 %r0, -2.25;", static_cast<uint32_t>(-3)},
      {"cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7FFFFFFF},
      {"cvt.rzi.u32.f32 %r0, -5.0;", 0},
      {"cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0},
      {"cvt.sat.s8.s32 %r0, -300;", static_cast<uint32_t>(-128)},
      {"cvt.sat.u8.s32 %r0, 300;", 255},
      {"cvt.sat.f32.f32 %r0, 0f7FC00000;", 0},
      {"mov.b32 %r1, 0x40003FC0; fma.rn.bf16x2 %r0, %r1, %r1, %r1;",
       0x40C04070},
  });
}

TEST_F(Instruction, FloatFunctions) {
  auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  expectResults({
      {"max.f32 %r0, 0f7FC00000, 1.0;", bits(1)},
      {"max.NaN.f32 %r0, 0f7FC00000, 1.0;", 0x7FFFFFFF},
      {"min.NaN.f32 %r0, 1.0, 0f7FC00000;", 0x7FFFFFFF},
      {"max.f32 %r0, 0f80000000, 0.0;", 0},
      {"min.f32 %r0, 0.0, 0f80000000;", 0x80000000},
      {"ex2.approx.ftz.f32 %r0, -130.0;", 0},
      {"ex2.approx.f32 %r0, -130.0;", bits(0x1p-130F)},
      {"lg2.approx.f32 %r0, 8.0;", bits(3)},
      {"rcp.approx.ftz.f32 %r0, 4.0;", bits(0.25)},
      {"rsqrt.approx.f32 %r0, 4.0;", bits(0.5)},
      {"sqrt.approx.f32 %r0, 9.0;", bits(3)},
      {"sin.approx.f32 %r0, 1.0;", bits(0.84147098F)},
      {"cos.approx.f32 %r0, 1.0;", bits(0.540302305F)},
      {"tanh.approx.f32 %r0, 1.0;", bits(0.76159416F)},
      {"div.approx.f32 %r0, 0f7F000000, 0f7F000000;", 0},
      {"div.full.f32 %r0, 0f7F000000, 0f7F000000;", bits(1)},
      {"testp.infinite.f32 %p0, 0fFF800000; selp.b32 %r0, 1, 0, %p0;", 1},
  });
}

TEST_F(Instruction, ComparisonsCombine) {
  const std::string start = "setp.lo.u32 %p2, %t, 16;",
                    end = "selp.b32 %r0, 1, 0, %p0; @%p1 add.s32 %r0, %r0, 2;";
  expectLanes(start + "setp.ge.and.s32 %p0|%p1, %t, 8, %p2;" + end,
              [](uint32_t t) { return t < 8 ? 2 : t < 16; });
  expectLanes(start + "setp.ge.or.s32 %p0|%p1, %t, 8, !%p2;" + end,
              [](uint32_t t) { return t < 8    ? 2
                                      : t < 16 ? 1
                                               : 3; });
  expectLanes(start + "setp.ge.xor.s32 %p0|%p1, %t, 8, %p2;" + end,
              [](uint32_t t) { return t < 8 || t >= 16 ? 1 : 2; });
}

TEST_F(Instruction, WarpExchanges) {
  expectLanes("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;",
              [](uint32_t t) { return t % 8 < 3 ? t : t - 3; });
  expectLanes(
      "shfl.sync.down.b32 %r0|%p0, %t, 3, 31, -1; @!%p0 mov.b32 %r0, 0;",
      [](uint32_t t) { return t < 29 ? t + 3 : 0; });
  expectLanes("mov.b32 %r0, %t; shfl.sync.bfly.b32 %r0, %r0, 5, 31, -1;",
              [](uint32_t t) { return t ^ 5; });
  expectLanes("shfl.sync.idx.b32 %r0, %t, 2, 0x1C1F, -1;",
              [](uint32_t t) { return t / 4 * 4 + 2; });
  expectLanes(
      "shfl.sync.idx.b32 %r0, %t, 9, 31, 0xFF;", [](uint32_t) { return ~0U; },
      8);
  expectLanes("setp.lt.u32 %p0, %t, 4; vote.sync.ballot.b32 %r0, !%p0, -1;",
              [](uint32_t) { return 0xFFFFFFF0; });
  expectLanes(
      "setp.lt.u32 %p0, %t, 40; vote.sync.all.pred %p0, %p0, -1; selp.b32 %r0, "
      "1, 0, %p0;",
      [](uint32_t t) { return t < 32; }, 64);
  expectLanes("sub.s32 %r1, %t, 4; redux.sync.min.s32 %r0, %r1, -1;",
              [](uint32_t) { return -4U; });
  expectLanes("shr.u32 %r1, %t, 3; match.any.sync.b32 %r0, %r1, -1;",
              [](uint32_t t) { return 0xFFU << t / 8 * 8; });
  expectLanes(
      "setp.lt.u32 %p0, %t, 40; bar.red.popc.u32 %r0, 0, !%p0;",
      [](uint32_t) { return 30; }, 70);
  expectLanes(
      "mov.u32 %r0, %lanemask_lt;",
      [](uint32_t t) { return (1U << t % 32) - 1; }, 64);
}

TEST_F(Instruction, LanesReconverge) {
  auto all = [](uint32_t) { return ~0U; };
  expectLanes("mov.b32 %r1, %t; loop: sub.s32 %r1, %r1, 1; setp.gt.s32 %p0, "
              "%r1, 0; @%p0 bra loop; activemask.b32 %r0;",
              all);
  // One side of the branch is laid out after the join.
  expectLanes("setp.lt.u32 %p0, %t, 9; @%p0 bra cold; join: activemask.b32 "
              "%r0; bra end; cold: bra join; end:",
              all);
}

TEST_F(Instruction, Atomics) {
  expectLanes("atom.global.add.u32 %r0, [%in], 2;",
              [](uint32_t t) { return 2 * t; });
  expectLanes("atom.global.inc.u32 %r0, [%in], 4;",
              [](uint32_t t) { return t % 5; });
  expectLanes("atom.cas.b32 %r1, [%inT], 3, 99; ld.b32 %r0, [%inT];",
              [](uint32_t t) { return t == 3 ? 99 : t; });
  expectLanes("red.global.min.s32 [%inT], -1; ld.b32 %r0, [%inT];",
              [](uint32_t) { return ~0U; });
  expectLanes("st.shared.b32 [%s], 0; bar.sync 0; mov.b32 %r1, 0x40003C00; "
              "red.shared.add.noftz.f16x2 [%s], %r1; bar.sync 0; ld.shared.b32 "
              "%r0, [%s];",
              [](uint32_t) { return 0x54005000; });
}

TEST_F(Instruction, GenericAddressesAndZeroFill) {
  expectLanes("cvt.u64.u32 %d0, %sT; cvta.shared.u64 %d0, %d0; st.b32 [%d0], "
              "%t; ld.shared.b32 %r0, [%sT];",
              [](uint32_t t) { return t; });
  expectLanes(
      "cp.async.ca.shared.global [%sT], [%in+-64], 4, 0; cp.async.wait_all; "
      "ld.shared.b32 %r0, [%sT];",
      [](uint32_t) { return 0; });
  expectLanes("cp.async.ca.shared.global [%sT], [%inT+1024], 4, 1; "
              "cp.async.wait_all; ld.shared.b32 %r0, [%sT];",
              [](uint32_t t) { return t; });
  expectLanes("setp.lt.u32 %p0, %t, 9; cp.async.ca.shared.global [%sT], "
              "[%inT], 4, %p0; cp.async.wait_all; ld.shared.b32 %r0, [%sT];",
              [](uint32_t t) { return t < 9 ? 0 : t; });
}

TEST_F(Instruction, LoadMatrix) {
  // Element i of the shared tile is i, and lane L supplies row L.
  std::string fill = "mad.lo.u32 %r1, %t, 0x20002, 0x10000; st.shared.b32 "
                     "[%sT], %r1; bar.sync 0; mad.lo.u32 %r2, %t, 16, %s;";
  expectLanes(fill + "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r2];",
              [](uint32_t t) { return 2 * t | (2 * t + 1) << 16; });
  expectLanes(
      fill + "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r2];",
      [](uint32_t t) {
        uint32_t first = t % 4 * 16 + t / 4;
        return first | (first + 8) << 16;
      });
}

TEST_F(Instruction, MatrixProducts) {
  // A's lower rows hold their lane's number in its first element, as does B.
  auto product = [](uint32_t t) {
    uint32_t sum = 0;
    for (uint32_t k = 0; k < 4; ++k)
      sum += (t / 4 * 4 + k) * ((t % 4 * 2 + 1) * 4 + k);
    return sum;
  };
  const std::string
      operands =
          " {%r4, %r5, %r6, %r0}, {0, 0, 0, %r1}, {0, %r1}, {%b, %b, %b, %b};",
      toInteger = "cvt.rni.u32.f32 %r0, %r0;";
  const std::string mma = "mma.sync.aligned.row.col.",
                    single = "cvt.rn.f32.u32 %r1, %t;";
  expectLanes("mov.b32 %r1, %t;" + mma + "m16n8k32.s32.s8.s8.s32" + operands,
              product);
  expectLanes(single + "cvt.rn.f16x2.f32 %r1, 0.0, %r1;" + mma +
                  "m16n8k16.f32.f16.f16.f32" + operands + toInteger,
              product);
  expectLanes(single + "cvt.rn.bf16x2.f32 %r1, 0.0, %r1;" + mma +
                  "m16n8k16.f32.bf16.bf16.f32" + operands + toInteger,
              product);
  // tf32 ignores the low 13 bits.
  expectLanes(single + "or.b32 %r1, %r1, 0x1FFF;" + mma +
                  "m16n8k8.f32.tf32.tf32.f32" + operands + toInteger,
              product);
  expectLanes(
      "mov.b32 %r1, 0x3C003C00;" + mma +
          "m16n8k8.f16.f16.f16.f16 {%r4, %r0}, {0, %r1}, {%r1}, {%r1, %r1};",
      [](uint32_t) { return 0x48804880; });

  // 8 * 1 * 0.875 is added to 2^26, -2^26, -2^27 and infinity.
  for (auto [before, after] : {std::pair{0x4C800000U, 0x4C800000U},
                               {0xCC800000U, 0xCC7FFFFEU},
                               {0xCD000000U, 0xCCFFFFFFU},
                               {0x7F800000U, 0x7F800000U}})
    expectLanes(
        "mov.b32 %r1, 0x3F800000; mov.b32 %r2, 0x3F600000; mov.b32 %r3, " +
            std::to_string(before) + ";" + mma +
            "m16n8k8.f32.tf32.tf32.f32 {%r4, %r5, %r6, %r0}, {%r1, %r1, %r1, "
            "%r1}, {%r2, %r2}, {%r3, %r3, %r3, %r3};",
        [=](uint32_t) { return after; });
}

} // namespace
