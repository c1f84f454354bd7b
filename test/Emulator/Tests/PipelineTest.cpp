// A warp-specialised matmul gives the right values, and fails without any one
// of its fences, waits and barriers.

#include "Harness.h"

#include <bit>

namespace {

constexpr unsigned rows = 120, depth = 88;

struct Step {
  std::string ptx;
  /// If set, the fault that deleting the step must cause.
  const char *fault = nullptr;
};

// out[128, 16] = x * x[:16] transposed. One thread loads six tiles of 128 x 16,
// the last one ragged, into two stages. Two warpgroups take 64 rows each. The
// mbarriers at %s and %s+8 say that a stage is full, and the next two that it
// is free. The result leaves through the first stage.
const Step steps[] = {
    {"mov.u32 %r8, dynamic; mov.u32 %r9, 0; setp.eq.u32 %p0, %t, 256;"
     "@%p0 mbarrier.init.shared.b64 [%s], 1; @%p0 mbarrier.init.shared.b64 "
     "[%s+8], 1;"
     "@%p0 mbarrier.init.shared.b64 [%s+16], 2; @%p0 mbarrier.init.shared.b64 "
     "[%s+24], 2;"
     "fence.mbarrier_init.release.cluster;"},
    {"bar.sync 0;", "race"},
    {"setp.lt.u32 %p1, %t, 256; @%p1 bra consumer;"},
    {"setmaxnreg.dec.sync.aligned.u32 40;", "deadlock"},
    {"@!%p0 ret; produce: and.b32 %r10, %r9, 1; mad.lo.u32 %r11, %r10, 8, %s;"
     "mad.lo.u32 %r12, %r10, 4096, %r8; bfe.u32 %r13, %r9, 1, 1; xor.b32 %r13, "
     "%r13, 1;"},
    {waitFor("%r11+16", "%r13"), "an arrival counts 1"},
    {"mbarrier.arrive.expect_tx.shared.b64 _, [%r11], 4096; shl.b32 %r14, %r9, "
     "4;"
     "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
     "bytes [%r12], [%map, {%r14, 0}], [%r11];"
     "add.u32 %r9, %r9, 1; setp.lt.u32 %p1, %r9, 6; @%p1 bra produce; ret;"},

    {"consumer: setmaxnreg.inc.sync.aligned.u32 232; shr.u32 %r15, %t, 7;"
     "and.b32 %r16, %t, 127; setp.eq.u32 %p0, %r16, 0;"
     "consume: and.b32 %r10, %r9, 1; mad.lo.u32 %r11, %r10, 8, %s;"
     "mad.lo.u32 %r12, %r10, 4096, %r8; bfe.u32 %r13, %r9, 1, 1;"},
    {waitFor("%r11", "%r13"), "the bulk load at PTX line 8 has not"},
    {"shr.u32 %r12, %r12, 4; cvt.u64.u32 %d1, %r12; or.b64 %d1, %d1, "
     "0xC000001000010000;"
     "mad.wide.u32 %d0, %r15, 128, %d1; setp.ne.u32 %p2, %r9, 0;"},
    {"wgmma.fence.sync.aligned;", "expected a wgmma.fence"},
    {"wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r0, %r1, %r2, "
     "%r3, %r4, %r5, %r6, %r7}, %d0, %d1, %p2, 1, 1, 0, 0;"},
    {"wgmma.commit_group.sync.aligned;", "reads there and has not been waited"},
    {"wgmma.wait_group.sync.aligned 1;", "reads there and has not been waited"},
    {"xor.b32 %r11, %r11, 8; and.pred %p2, %p2, %p0;"},
    {"@%p2 mbarrier.arrive.shared.b64 _, [%r11+16];", "deadlock"},
    {"add.u32 %r9, %r9, 1; setp.lt.u32 %p1, %r9, 6; @%p1 bra consume;"},
    {"wgmma.wait_group.sync.aligned 0;", "premature use of an accumulator"},

    {"cvt.rn.bf16x2.f32 %r20, %r1, %r0; cvt.rn.bf16x2.f32 %r21, %r3, %r2;"
     "cvt.rn.bf16x2.f32 %r22, %r5, %r4; cvt.rn.bf16x2.f32 %r23, %r7, %r6;"
     "shr.u32 %r10, %t, 5; and.b32 %r11, %t, 15; and.b32 %r12, %t, 16;"
     "mad.lo.u32 %r10, %r10, 16, %r11; mad.lo.u32 %r10, %r10, 32, %r12; "
     "add.u32 %r10, %r10, %r8;"},
    {"bar.sync 1, 256;", "reads there and has not been waited"},
    {"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r10], {%r20, %r21, %r22, "
     "%r23};"},
    {"fence.proxy.async.shared::cta;", "no fence.proxy.async"},
    {"add.u32 %r11, %r15, 2;"},
    {"bar.sync %r11, 128;", "race"},
    {"@!%p0 ret; mad.lo.u32 %r10, %r15, 2048, %r8; mad.wide.u32 %d0, %r15, "
     "2048, %out;"
     "cp.async.bulk.global.shared::cta.bulk_group [%d0], [%r10], 2048;"},
    {"cp.async.bulk.commit_group;", "the block ends"},
    {"cp.async.bulk.wait_group.read 0;", "the block ends"},
};

int xValue(unsigned row, unsigned k) {
  return row < rows ? static_cast<int>((row * 7 + k * k + row * k / 5) % 3) - 1
                    : 0;
}

uint16_t bf16(int value) {
  return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
}

class Pipeline : public HopperHarness {
protected:
  Outcome runWithout(const Step *deleted) {
    std::vector<uint16_t> x(rows * depth);
    for (unsigned i = 0; i < x.size(); ++i)
      x[i] = bf16(xValue(i / depth, i % depth));
    resetTo(x, 4096);
    EXPECT_TRUE(passes(encode({.base = in,
                               .sizes = {depth, rows},
                               .strides = {2 * depth},
                               .box = {16, 128},
                               .type = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                               .swizzle = CU_TENSOR_MAP_SWIZZLE_32B})));
    std::string body;
    for (const Step &step : steps)
      body += (&step == deleted ? "" : step.ptx) + "\n";
    return resume(body, {1, 384, 8192});
  }
};

TEST_F(Pipeline, Values) {
  ASSERT_TRUE(passes(runWithout(nullptr)));
  std::vector<uint32_t> expected(1024);
  for (unsigned i = 0; i < 2048; ++i) {
    int sum = 0;
    for (unsigned k = 0; k < depth; ++k)
      sum += xValue(i / 16, k) * xValue(i % 16, k);
    expected[i / 2] |= uint32_t{bf16(sum)} << i % 2 * 16;
  }
  EXPECT_EQ(output(1024), expected);
}

TEST_F(Pipeline, EverySynchronisationIsNeeded) {
  for (const Step &step : steps) {
    if (!step.fault)
      continue;
    Outcome outcome = runWithout(&step);
    EXPECT_NE(outcome.status, CUDA_SUCCESS) << step.ptx;
    EXPECT_TRUE(fails(outcome, outcome.status, step.fault)) << step.ptx;
  }
}

} // namespace
