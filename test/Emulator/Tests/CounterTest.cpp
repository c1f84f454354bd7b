// The counters, on access patterns whose cost is known.

#include "Harness.h"

namespace {

using Counter = Harness;

/// Points %d0 at global memory and %r0 at shared memory, `bytes` per thread.
std::string strided(unsigned bytes) {
  std::string stride = std::to_string(bytes);
  return "mad.wide.u32 %d0, %t, " + stride + ", %in; mad.lo.u32 %r0, %t, " +
         stride + ", %s;\n";
}

TEST_F(Counter, LaunchesBlocksAndInstructions) {
  ASSERT_TRUE(passes(run("", {3, 64})));
  ASSERT_TRUE(passes(launch({2, 64})));
  EXPECT_EQ(counter("launches"), 2U);
  EXPECT_EQ(counter("blocks"), 5U);
  EXPECT_EQ(counter("warp_instructions"), 5U * 2 * 9);
  EXPECT_EQ(counter("allocations"), 2U);
  EXPECT_EQ(counter("bytes_to_device"), 4096U);
}

TEST_F(Counter, Sectors) {
  const struct {
    unsigned stride;
    const char *access;
    uint64_t sectors, used;
  } cases[] = {
      {4, "ld.global.b32 %r1, [%d0];", 4, 128},
      {4, "ld.global.b32 %r1, [%d0+4];", 5, 128},
      {0, "ld.global.b32 %r1, [%d0];", 1, 4},
      {64, "ld.b32 %r1, [%d0];", 32, 128},
      {16, "cp.async.cg.shared.global [%r0], [%d0], 16;", 16, 512},
      {16, "cp.async.cg.shared.global [%r0], [%d0], 16, 2;", 16, 64},
      {16, "cp.async.cg.shared.global [%r0], [%d0], 16, 0;", 0, 0},
  };
  for (const auto &test : cases) {
    SCOPED_TRACE(test.access);
    ASSERT_TRUE(passes(run(strided(test.stride) + test.access)));
    EXPECT_EQ(counter("global_load_sectors"), test.sectors);
    EXPECT_EQ(counter("global_load_bytes_used"), test.used);
  }
  ASSERT_TRUE(passes(run("st.global.b16 [%outT], 0;")));
  EXPECT_EQ(counter("global_store_sectors"), 4U);
  EXPECT_EQ(counter("global_store_bytes_used"), 64U);
}

TEST_F(Counter, BankConflicts) {
  const char *word = "st.shared.b32 [%r0], 0;",
             *pair = "st.shared.b64 [%r0], 0;",
             *quad = "st.shared.v2.b64 [%r0], {0, 0};";
  const struct {
    unsigned stride;
    const char *access;
    uint64_t wavefronts, conflicts;
  } cases[] = {
      {4, word, 1, 0},
      {0, word, 1, 0},
      {12, word, 1, 0},
      {8, word, 2, 1},
      {128, word, 32, 31},
      {8, pair, 2, 0},
      {16, pair, 4, 2},
      {16, quad, 4, 0},
      {80, quad, 4, 0},
      {64, quad, 16, 12},
      {1, "st.shared.b8 [%r0], 0;", 1, 0},
  };
  for (const auto &test : cases) {
    SCOPED_TRACE(strided(test.stride) + test.access);
    ASSERT_TRUE(passes(run(strided(test.stride) + test.access)));
    EXPECT_EQ(counter("shared_wavefronts"), test.wavefronts);
    EXPECT_EQ(counter("bank_conflicts"), test.conflicts);
  }
}

TEST_F(Counter, ConflictsOfLoadMatrixByLine) {
  ASSERT_TRUE(passes(
      run(strided(128) +
          "st.shared.v2.b64 [%r0], {0, 0}; bar.sync 0;\n"
          "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r0];")));
  EXPECT_NE(counters().find(R"("bank_conflicts_by_line": {"3": 28, "4": 14})"),
            std::string::npos);
}

TEST_F(Counter, TensorCoreWork) {
  ASSERT_TRUE(passes(
      run("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r0, %r1, %r2, "
          "%r3}, {%t, %t, %t, %t}, {%t, %t}, {%t, %t, %t, %t};"
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%r0, %r1, %r2, "
          "%r3}, {%t, %t, %t, %t}, {%t, %t}, {%t, %t, %t, %t};",
          {.threads = 64})));
  EXPECT_EQ(counter("mma_instructions"), 4U);
  EXPECT_EQ(counter("mma_multiply_adds"), 2U * (2048 + 1024));
}

} // namespace
