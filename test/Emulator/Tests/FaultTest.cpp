// Each check catches a planted fault, and passes the kernel without it.
// RaceTest.cpp does the same for races.

#include "Harness.h"

namespace {

using Fault = Harness;

TEST_F(Fault, NamesItsPlaceAndSticks) {
  EXPECT_TRUE(fails(
      run("mad.lo.u32 %r0, %b, 100, %t;\nsetp.eq.u32 %p0, %r0, 137;\n@%p0 "
          "trap;",
          {2, 64}),
      failed, "kernel test, PTX line 4, block (1,0,0), thread (37,0,0): trap"));
  CUdeviceptr address = 0;
  EXPECT_EQ(cuCtxSynchronize(), failed);
  EXPECT_EQ(cuMemAlloc_v2(&address, 4), failed);
  EXPECT_TRUE(passes(run("")));
}

TEST_F(Fault, UnknownOrIllFormedPtx) {
  const std::pair<const char *, const char *> cases[] = {
      {"frob.b32 %r0, %r1;", "PTX line 2: unknown instruction 'frob'"},
      {"add.wibble.s32 %r0, %r1, 1;", "unknown modifier '.wibble'"},
      {"ld.shared.nc.b32 %r0, [%s];", "unknown modifier '.nc'"},
      {"add.rn.rz.f32 %r0, %r1, %r2;", "unknown modifier '.rz'"},
      {"add.bf16 %h0, %h1, %h2;", "expected a type"},
      {"fma.f32 %r0, %r1, %r2, %r3;", "a rounding modifier"},
      {"cvt.s32.f32 %r0, %r1;", "expected a modifier"},
      {"add.s32 %r0, %r1;", "more operands"},
      {"not.b32 %r0, %r1, %r2;", "fewer operands"},
      {"add.s32 %r0, %d1, 1;", "%d1 has 64"},
      {"add.s32 %r0, %r32, 1;", "'%r32' is not declared"},
      {"mov.u32 %tid.x, 1;", "a declared register"},
      {"ld.global.b32 %r0, [%r1];", "a wider address register"},
      {"ld.global.b32 %r0, [tile];", "state space"},
      {"ld.global.v4.b32 {%r0, %r1}, [%in];", "a vector of 4"},
      {"cp.async.cg.shared.global [%s], [%in], 8;", "a size of 16"},
      {"{ inner: } bra inner;", "label 'inner' is not defined"},
      {".shared .b8 big[45057];", "allows 49152"},
      {"bar.sync 16;", "at most 15"},
      {"cp.async.ca.shared.global [%s], [%in], 4, 5;", "at most 4"},
      {"ld.global.b32 %r0, [0];", "expected a register"},
      {".frob 1;", "unknown directive"},
      {"/* open", "unterminated comment"},
  };
  for (auto [body, text] : cases)
    EXPECT_TRUE(fails(check(body), CUDA_ERROR_INVALID_PTX, text)) << body;
}

TEST_F(Fault, TruncatedPtxIsRejectedAtEveryLength) {
  std::string text = moduleAround("@!%p0 ld.v2.b32 {%r0, _}, [%in+-8];");
  ASSERT_TRUE(passes(load(text)));
  for (size_t length = 0; length < text.size(); ++length)
    EXPECT_NE(load(text.substr(0, length)).status, CUDA_SUCCESS) << length;
}

TEST_F(Fault, OutOfBounds) {
  constexpr CUresult illegal = CUDA_ERROR_ILLEGAL_ADDRESS;
  EXPECT_TRUE(passes(run("ld.global.u8 %r0, [%in+4095];")));
  EXPECT_TRUE(fails(run("ld.global.u8 %r0, [%in+4096];"), illegal,
                    "offset 4096 in an allocation of 4096"));
  EXPECT_TRUE(fails(run("st.global.b32 [%out+-4], 1;"), illegal, "offset -4"));
  EXPECT_TRUE(fails(run("mov.b64 %d0, 0; ld.b32 %r0, [%d0];"), illegal,
                    "no allocation"));
  EXPECT_TRUE(fails(run("st.shared.b32 [%s+4096], 1;"), illegal,
                    "out-of-bounds shared write"));
  EXPECT_TRUE(
      passes(run("st.shared.b32 [dynamic+12], 1;", {.sharedBytes = 16})));
  EXPECT_TRUE(fails(run("st.shared.b32 [dynamic+12], 1;", {.sharedBytes = 14}),
                    illegal, "shared"));
  EXPECT_TRUE(fails(run(".local .b32 a[2]; st.local.b32 [a+8], 1;"), illegal,
                    "out-of-bounds local"));
  EXPECT_TRUE(fails(run("ld.param.b32 %r0, [out+8];"), illegal,
                    "out-of-bounds parameter"));
  EXPECT_TRUE(fails(run("cp.async.ca.shared.global [%sT], [%inT+4000], 4;"),
                    illegal, "thread (24,0,0)"));
}

TEST_F(Fault, UseAfterFree) {
  ASSERT_TRUE(passes(run("ld.global.b32 %r0, [%in];")));
  ASSERT_EQ(cuMemFree_v2(in), CUDA_SUCCESS);
  EXPECT_TRUE(fails(launch(), CUDA_ERROR_ILLEGAL_ADDRESS, "was freed"));
}

TEST_F(Fault, Misaligned) {
  for (const char *body :
       {"ld.global.b32 %r0, [%in+2];",
        "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%in+8];",
        "st.shared.v2.b32 [%s+4], {1, 2};",
        "cp.async.cg.shared.global [%s], [%in+4], 16;",
        "cp.async.cg.shared.global [%s+8], [%in], 16;",
        "red.global.add.u32 [%in+1], 1;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];"})
    EXPECT_TRUE(fails(run(body), CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned"))
        << body;
}

TEST_F(Fault, Uninitialised) {
  EXPECT_TRUE(
      passes(run("st.global.b16 [%outT], 1; ld.global.b16 %h0, [%outT];")));
  EXPECT_TRUE(
      fails(run("st.global.b16 [%outT], 1; ld.global.b32 %r0, [%outT];"),
            failed, "uninitialised global read"));
  EXPECT_TRUE(fails(run("red.global.add.u32 [%out], 1;"), failed,
                    "uninitialised global atomic"));
  EXPECT_TRUE(fails(run("st.shared.b8 [%sT], 1; ld.shared.b16 %h0, [%sT];"),
                    failed, "uninitialised shared"));
  EXPECT_TRUE(fails(
      run(".local .b32 a[2]; st.local.b32 [a], 1; ld.local.b32 %r0, [a+4];"),
      failed, "uninitialised local"));
  EXPECT_TRUE(passes(run("st.shared.b8 [%sT], 1; .pragma \"used_bytes_mask "
                         "0x1\"; ld.shared.b16 %h0, [%sT];")));
}

TEST_F(Fault, SharedMemoryDoesNotOutliveItsBlock) {
  EXPECT_TRUE(fails(run("setp.eq.u32 %p0, %b, 0; @%p0 st.shared.b32 [%sT], 1; "
                        "ld.shared.b32 %r0, [%sT];",
                        twoBlocks),
                    failed, "block (1,0,0), thread (0,0,0): uninitialised"));
}

TEST_F(Fault, CopiesCarryUninitialisedBytes) {
  ASSERT_TRUE(passes(check("ld.global.b32 %r0, [%inT];")));
  EXPECT_EQ(output(1)[0], 0xFFFFFFFF);
  ASSERT_EQ(cuMemcpyDtoD_v2(in + 21, out, 1), CUDA_SUCCESS);
  EXPECT_TRUE(fails(launch(), failed, "thread (5,0,0): uninitialised"));
}

TEST_F(Fault, DivergentBarriers) {
  std::string lanes = "setp.lt.u32 %p0, %t, 7;",
              warps = "setp.lt.u32 %p0, %t, 32;";
  for (const std::string &split : {lanes, warps}) {
    EXPECT_TRUE(passes(run(
        split + "@%p0 bra join; mov.u32 %r0, 1; join: bar.sync 0;", twoWarps)));
    for (const char *body :
         {"@%p0 bar.sync 0;", "@%p0 ret; bar.sync 0;",
          "@%p0 bra other; bar.sync 0; ret; other: bar.sync 0;"})
      EXPECT_TRUE(
          fails(run(split + body, twoWarps), failed, "divergent barrier"))
          << split << body;
  }
  EXPECT_TRUE(fails(run(lanes + "@%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;"),
                    failed, "lanes 0xffffff80"));
  EXPECT_TRUE(fails(run("bar.warp.sync 0xFFFF;"),
                    CUDA_ERROR_ILLEGAL_INSTRUCTION, "member mask"));
  EXPECT_TRUE(fails(run(lanes + "@%p0 bra.uni end; end:"),
                    CUDA_ERROR_ILLEGAL_INSTRUCTION, "bra.uni"));
  EXPECT_TRUE(fails(run("mov.b32 %r0, 16; bar.sync %r0;"),
                    CUDA_ERROR_ILLEGAL_INSTRUCTION, "below 16"));
  EXPECT_TRUE(fails(
      run("movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;", {.threads = 16}),
      CUDA_ERROR_ILLEGAL_INSTRUCTION, "32 lanes"));
}

TEST_F(Fault, EndlessLoop) {
  setenv("MOD_EMULATOR_STEP_LIMIT", "1000", 1);
  EXPECT_TRUE(fails(run("again: bra again;"), CUDA_ERROR_LAUNCH_TIMEOUT,
                    "1000 warp instructions"));
}

} // namespace
