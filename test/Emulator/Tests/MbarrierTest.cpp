// What an mbarrier orders, and each way to misuse one.

#include "Harness.h"

namespace {

using Mbarrier = HopperHarness;

const std::string at = "%s+1024",
                  arrive = "mbarrier.arrive.shared.b64 _, [%s+1024];",
                  wait = waitFor(at, "0");

/// %p0 holds in thread 0 and %p1 in warp 0. %r1 is the other warp's word.
std::string start(unsigned count) {
  return "setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32; xor.b32 %r1, %sT, "
         "128;"
         "st.shared.b32 [%sT], -1; @%p0 mbarrier.init.shared.b64 [%s+1024], " +
         std::to_string(count) + "; bar.sync 0;";
}

/// Warp 1 produces, and warp 0 then reads its words.
std::string handOver(unsigned count, const std::string &producer,
                     const std::string &consumer) {
  return start(count) + "@%p1 bra consume;" + producer +
         "ret; consume:" + consumer +
         "ld.shared.b32 %r0, [%r1]; st.b32 [%outT], %r0;";
}

TEST_F(Mbarrier, OrdersWhatCameBeforeTheArrival) {
  std::string write = "st.shared.b32 [%sT], %t;";
  ASSERT_TRUE(passes(run(handOver(32, write + arrive, wait), twoWarps)));
  EXPECT_EQ(output(32)[5], 37U);
  EXPECT_TRUE(
      fails(run(handOver(32, arrive + write, wait), twoWarps), failed, "race"));
  EXPECT_TRUE(
      fails(run(handOver(32, write + arrive, ""), twoWarps), failed, "race"));
}

TEST_F(Mbarrier, OrdersOnlyTheThreadsThatTakePart) {
  std::string write = "st.shared.b32 [%sT], %t;", sync = "bar.warp.sync -1;",
              oneArrives = "elect.sync _|%p2, -1; @%p2 " + arrive,
              oneWaits = "@!%p0 bra skip;" + wait + "skip:";
  EXPECT_TRUE(passes(
      run(handOver(1, write + sync + oneArrives, oneWaits + sync), twoWarps)));
  EXPECT_TRUE(fails(run(handOver(1, write + oneArrives, wait), twoWarps),
                    failed, "thread 33 wrote"));
  EXPECT_TRUE(fails(run(handOver(32, write + arrive, oneWaits), twoWarps),
                    failed, "race"));
}

TEST_F(Mbarrier, LanesOfOneWarpWaitForEachOther) {
  std::string rest = " bra other;" + wait + "ret; other:" + arrive;
  EXPECT_TRUE(passes(run(start(1) + "@%p0" + rest, {.threads = 2})));
  EXPECT_TRUE(passes(run(start(1) + "@!%p0" + rest, {.threads = 2})));
}

TEST_F(Mbarrier, ALateLaneJoinsAPollAsOne) {
  // Thread 0 waits for warp 1, while the rest of its warp polls ahead of it.
  EXPECT_TRUE(
      passes(run(start(1) +
                     "@%p0 mbarrier.init.shared.b64 [%s+1032], 32; bar.sync 0;"
                     "@!%p1 bra other; @!%p0 bra join;" +
                     waitFor("%s+1032", "0") + arrive + "join:" + wait +
                     "bar.warp.sync -1; ret; other: "
                     "mbarrier.test_wait.parity.shared.b64 %p2, [%s+1024], 0;"
                     "mbarrier.test_wait.parity.shared.b64 %p2, [%s+1024], 0;"
                     "mbarrier.arrive.shared.b64 _, [%s+1032];",
                 twoWarps)));
}

TEST_F(Mbarrier, PhasesStatesAndCounts) {
  auto test = [](const std::string &word) {
    return "mbarrier.test_wait.b64 %p2, [%d1+1024], %d0; selp.b32 %r0, 1, 0, "
           "%p2;"
           "st.b32 [%out+" +
           word + "], %r0;";
  };
  ASSERT_TRUE(passes(run(
      start(3) +
          "cvta.shared.u64 %d1, tile; mbarrier.arrive.b64 %d0, [%d1+1024], 2;" +
          test("0") + "mbarrier.arrive_drop.shared.b64 _, [%s+1024];" +
          test("4") +
          "mbarrier.arrive.release.cta.shared::cta.b64 %d0, [%s+1024];" +
          test("8") + arrive + test("12"),
      oneThread)));
  EXPECT_EQ(output(4), (std::vector<uint32_t>{0, 1, 0, 1}));
}

TEST_F(Mbarrier, TracksCpAsync) {
  std::string copy = "cp.async.ca.shared.global [%sT], [%inT], 4;",
              counted = "cp.async.mbarrier.arrive.noinc.shared.b64 [%s+1024];",
              uncounted = "cp.async.mbarrier.arrive.shared.b64 [%s+1024];";
  const std::string tracked[] = {
      copy + counted, copy + uncounted + arrive,
      copy + counted + "cp.async.wait_all; ld.shared.b32 %r0, [%sT];"};
  for (const std::string &producer : tracked) {
    ASSERT_TRUE(passes(run(handOver(32, producer, wait), twoWarps)))
        << producer;
    EXPECT_EQ(output(32)[5], 37U);
  }
  const std::string untracked[] = {copy + arrive, counted + copy,
                                   copy + counted +
                                       "ld.shared.b32 %r0, [%sT];"};
  for (const std::string &producer : untracked)
    EXPECT_TRUE(fails(run(handOver(32, producer, wait), twoWarps), failed,
                      "the cp.async at PTX line 2 has not been waited for"))
        << producer;
}

TEST_F(Mbarrier, Deadlock) {
  EXPECT_TRUE(
      fails(run(start(33) + arrive + wait), CUDA_ERROR_LAUNCH_TIMEOUT,
            "deadlock: the mbarrier's phase lacks 1 arrivals and 0 bytes"));
  EXPECT_TRUE(
      fails(run(start(1) + "mbarrier.expect_tx.shared.b64 [%s+1024], 48;" +
                    arrive + wait,
                oneThread),
            CUDA_ERROR_LAUNCH_TIMEOUT, "0 arrivals and 48 bytes"));
}

TEST_F(Mbarrier, DeadlockNamesEveryWait) {
  EXPECT_TRUE(
      fails(run(start(1) + "@%p1 bra other;\n" + wait + "ret; other:\n" + wait,
                twoWarps),
            CUDA_ERROR_LAUNCH_TIMEOUT, "; warps wait at PTX lines 3 4"));
}

TEST_F(Mbarrier, Lifetime) {
  std::string init = "@%p0 mbarrier.init.shared.b64 [%s+1024], 64;",
              inval = "@%p0 mbarrier.inval.shared.b64 [%s+1024];",
              sync = "bar.sync 0;";
  EXPECT_TRUE(passes(run(start(64) + arrive + wait + sync + inval + init +
                             sync + arrive + wait,
                         {2, 64})));
  EXPECT_TRUE(
      fails(run(arrive), failed, "no mbarrier is initialised at 0x800"));
  EXPECT_TRUE(
      fails(run(start(64) + inval + sync + arrive), failed, "no mbarrier"));
  EXPECT_TRUE(
      fails(run("setp.eq.u32 %p0, %t, 0;" + init + arrive), failed, "race"));
  EXPECT_TRUE(fails(run(start(32) + arrive + wait + inval), failed, "race"));
  EXPECT_TRUE(
      fails(run(start(1) + "st.shared.b32 [%s+1028], 0;" + arrive, oneThread),
            failed, "was overwritten"));
  EXPECT_TRUE(fails(run("mbarrier.init.shared.b64 [%s+4], 1;"),
                    CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned"));
}

TEST_F(Mbarrier, CountsOutOfRange) {
  constexpr CUresult illegal = CUDA_ERROR_ILLEGAL_INSTRUCTION;
  for (unsigned count : {0, 1 << 20})
    EXPECT_TRUE(fails(run(start(count)), illegal, "count of 1 to 1048575"));
  EXPECT_TRUE(fails(run(start((1 << 20) - 1) +
                        "cp.async.mbarrier.arrive.shared.b64 [%s+1024];"),
                    illegal, "at most 1048575 arrivals"));
  EXPECT_TRUE(fails(
      run(start(1) + "mbarrier.expect_tx.shared.b64 [%s+1024], 0x100000;"),
      illegal, "at most 1048575 bytes"));
  EXPECT_TRUE(fails(
      run(start(1) + "mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 16;"),
      failed,
      "thread (1,0,0): an arrival counts 1 on an mbarrier whose phase lacks 0 "
      "arrivals"));
}

} // namespace
