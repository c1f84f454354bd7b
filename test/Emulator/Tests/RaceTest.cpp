// Races between threads and between blocks are caught, and what is properly
// synchronised passes.

#include "Harness.h"

namespace {

using Race = Harness;

/// Initialises a word per thread, and points %r1 at thread `%t ^ distance`'s.
std::string withPartner(unsigned distance) {
  return "st.shared.b32 [%sT], -1; bar.sync 0; xor.b32 %r1, %sT, " +
         std::to_string(4 * distance) + ";";
}

TEST_F(Race, EveryHazardNeedsABarrier) {
  const std::string read = "ld.shared.b32 %r0, [%r1];",
                    write = "st.shared.b32 [%sT], %t;",
                    overwrite = "st.shared.b32 [%r1], %t;",
                    add = "red.shared.add.u32 [%r1], 1;";
  const std::pair<std::string, std::string> hazards[] = {{write, read},
                                                         {read, write},
                                                         {write, overwrite},
                                                         {write, add},
                                                         {add, write}};
  for (const auto &[first, second] : hazards) {
    auto separated = [&](unsigned distance, const char *barrier) {
      return run(
          withPartner(distance).append(first).append(barrier).append(second),
          twoWarps);
    };
    SCOPED_TRACE(first + second);
    EXPECT_TRUE(passes(separated(0, "")));
    EXPECT_TRUE(fails(separated(1, ""), failed, "race"));
    EXPECT_TRUE(passes(separated(1, "bar.warp.sync -1;")));
    EXPECT_TRUE(fails(separated(32, "bar.warp.sync -1;"), failed, "race"));
    EXPECT_TRUE(passes(separated(32, "bar.sync 0;")));
  }
}

TEST_F(Race, NamesTheOtherThread) {
  EXPECT_TRUE(fails(run(withPartner(1) +
                        "\nst.shared.b32 [%sT], 0;\nld.shared.b32 %r0, [%r1];"),
                    failed, "thread 1 wrote there at PTX line 3"));
}

TEST_F(Race, HarmlessSharingIsNoRace) {
  EXPECT_TRUE(passes(
      run("st.shared.b32 [%s], 0; bar.sync 0; red.shared.add.u32 [%s], 1;",
          twoWarps)));
  EXPECT_TRUE(passes(run(
      "add.u32 %r0, %s, %t; st.shared.b8 [%r0], %t; ld.shared.b8 %r1, [%r0];",
      twoWarps)));
}

TEST_F(Race, EveryAtomicMustFollowTheStore) {
  // Thread 0's own atomic comes first, and is in order.
  auto count = [&](const std::string &barrier) {
    return run("setp.eq.u32 %p0, %t, 0; @%p0 st.shared.b32 [%s], 0;" + barrier +
                   "\nred.shared.add.u32 [%s], 1;",
               twoWarps);
  };
  EXPECT_TRUE(passes(count("bar.sync 0;")));
  EXPECT_TRUE(fails(count(""), failed, "thread (1,0,0): race"));
  EXPECT_TRUE(fails(count("bar.warp.sync -1;"), failed,
                    "thread 0 wrote there at PTX line 2"));
}

TEST_F(Race, AStoreDoesNotRepeatAnAtomic) {
  EXPECT_TRUE(fails(run("st.shared.b32 [%s], 0; bar.sync 0;"
                        "setp.eq.u32 %p0, %t, 0;"
                        "@%p0 red.shared.add.u32 [%s], 1;"
                        "@!%p0 st.shared.b32 [%s], 1;"),
                    failed, "race on a shared write"));
}

TEST_F(Race, PartialBarriersOrderOnlyTheirMembers) {
  auto exchange = [&](unsigned distance, const char *barrier) {
    return run(withPartner(distance) + "st.shared.b32 [%sT], %t;" + barrier +
                   "ld.shared.b32 %r0, [%r1];",
               {.threads = 128});
  };
  const char *halfBlocks =
      "shr.u32 %r2, %t, 6; add.u32 %r2, %r2, 1; bar.sync %r2, 64;";
  EXPECT_TRUE(passes(exchange(32, halfBlocks)));
  EXPECT_TRUE(fails(exchange(64, halfBlocks), failed, "race"));
  const char *halfWarps =
      "and.b32 %r2, %t, 16; shl.b32 %r2, 0xFFFF, %r2; bar.warp.sync %r2;";
  EXPECT_TRUE(passes(exchange(8, halfWarps)));
  EXPECT_TRUE(fails(exchange(16, halfWarps), failed, "race"));
}

TEST_F(Race, PartialWarpBarriersFormChains) {
  auto relay = [&](const std::string &barriers) {
    return run("setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p2, %t, 2;"
               "@%p0 st.shared.b32 [%s], 1;" +
                   barriers + "@%p2 ld.shared.b32 %r0, [%s];",
               {.threads = 3});
  };
  std::string lower = "@!%p2 bar.warp.sync 3;",
              upper = "@!%p0 bar.warp.sync 6;";
  EXPECT_TRUE(passes(relay(lower + upper)));
  EXPECT_TRUE(fails(relay(upper + lower), failed, "race"));
}

TEST_F(Race, AReadKeepsItsSideOfAPartialWarpBarrier) {
  auto overwrite = [&](const std::string &guard) {
    return run("st.shared.b32 [%s], 0; bar.sync 0; setp.eq.u32 %p0, %t, 0;"
               "ld.shared.b32 %r0, [%s]; bar.warp.sync 3;" +
                   guard +
                   "ld.shared.b32 %r0, [%s]; @%p0 st.shared.b32 [%s], 1;",
               {.threads = 2});
  };
  EXPECT_TRUE(passes(overwrite("@%p0 ")));
  EXPECT_TRUE(fails(overwrite("@!%p0 "), failed, "thread 1 read there"));
}

TEST_F(Race, ArriveOrdersOnlyWhatCameBefore) {
  std::string start = withPartner(32) + "setp.lt.u32 %p0, %t, 32;",
              write = "@%p0 st.shared.b32 [%sT], 1;",
              arrive = "@%p0 bar.arrive 1, 64;",
              read = "@%p0 ret; bar.sync 1, 64; ld.shared.b32 %r0, [%r1];";
  EXPECT_TRUE(passes(run(start + write + arrive + read, twoWarps)));
  EXPECT_TRUE(
      fails(run(start + arrive + write + read, twoWarps), failed, "race"));
}

TEST_F(Race, ReadersMayArriveOneAfterAnother) {
  auto overwrite = [&](const std::string &late) {
    return run("st.shared.b32 [%s], 0; bar.sync 0; setp.lt.u32 %p0, %t, 64;"
               "setp.lt.u32 %p1, %t, 32; @!%p0 bra writer;"
               "ld.shared.b32 %r0, [%s]; bar.arrive 1, 96;" +
                   late + "ret; writer: bar.sync 1, 96; st.shared.b32 [%s], 1;",
               {.threads = 96});
  };
  EXPECT_TRUE(passes(overwrite("")));
  EXPECT_TRUE(fails(overwrite("@%p1 ld.shared.b32 %r0, [%s];"), failed,
                    "thread 0 read there"));
}

TEST_F(Race, ConflictsBetweenBlocks) {
  std::string first = "setp.eq.u32 %p0, %b, 0;";
  EXPECT_TRUE(fails(run("st.global.b32 [%outT], %b;", twoBlocks), failed,
                    "another block of this launch writes"));
  EXPECT_TRUE(fails(
      run(first +
              "@%p0 st.global.b32 [%inT], 1; @!%p0 ld.global.b32 %r0, [%inT];",
          twoBlocks),
      failed, "conflicting global read"));
  EXPECT_TRUE(fails(
      run(first +
              "@%p0 ld.global.b32 %r0, [%inT]; @!%p0 st.global.b32 [%inT], 1;",
          twoBlocks),
      failed, "another block of this launch reads"));
  EXPECT_TRUE(fails(run(first + "@%p0 st.global.b32 [%inT], 1; @!%p0 "
                                "red.global.add.u32 [%inT], 1;",
                        twoBlocks),
                    failed, "conflicting"));
  EXPECT_TRUE(passes(run("red.global.add.u32 [%in], 1;", twoBlocks)));
  // Each of four blocks has one byte of every word, and a fifth clashes.
  std::string bytes = "and.b32 %r0, %b, 3; mad.wide.u32 %d0, %r0, 1, %outT; "
                      "st.global.b8 [%d0], %b;";
  EXPECT_TRUE(passes(run(bytes, {.blocks = 4})));
  EXPECT_TRUE(passes(launch({.blocks = 4})));
  EXPECT_TRUE(fails(launch({.blocks = 5}), failed, "block (4,0,0)"));
}

TEST_F(Race, NonCoherentLoadOfAFreshWrite) {
  std::string read = "ld.global.nc.b32 %r0, [%inT];";
  EXPECT_TRUE(passes(run("st.global.b32 [%outT], 1;" + read)));
  EXPECT_TRUE(
      fails(run("st.global.b32 [%inT], 1;" + read), failed, "non-coherent"));
}

TEST_F(Race, BlocksHandOverThroughAFenceAndAnAtomic) {
  // The last of three blocks reads what the other two wrote.
  auto handOver = [&](const std::string &atomic,
                      const std::string &load = "ld.global") {
    return run("mad.wide.u32 %d0, %b, 4, %out; st.global.b32 [%d0], %b;" +
                   atomic +
                   ".global.add.u32 %r0, [%in], 1; setp.eq.u32 %p0, %r0, 2;"
                   "@%p0 " +
                   load + ".v2.b32 {%r1, %r2}, [%out];",
               {3, 1});
  };
  for (const char *atomic :
       {"membar.gl; atom", "atom.acq_rel", "atom.acq_rel.gpu"})
    EXPECT_TRUE(passes(handOver(atomic))) << atomic;
  for (const char *atomic : {"atom", "membar.cta; atom", "atom.acq_rel.cta"})
    EXPECT_TRUE(fails(handOver(atomic), failed, "conflicting")) << atomic;
  EXPECT_TRUE(fails(handOver("membar.gl; atom", "ld.global.nc"), failed,
                    "non-coherent"));
}

TEST_F(Race, AReleasingStoreHandsOverWithinItsScope) {
  auto handOver = [&](const std::string &scope) {
    return run(
        "setp.eq.u32 %p0, %b, 0; @%p0 st.global.b32 [%out], 1;"
        "@%p0 st.release." +
            scope +
            ".global.b32 [%in], 1; @%p0 ret;"
            "ld.acquire.gpu.global.b32 %r0, [%in]; ld.global.b32 %r0, [%out];",
        {2, 1});
  };
  EXPECT_TRUE(passes(handOver("gpu")));
  EXPECT_TRUE(fails(handOver("cta"), failed, "conflicting"));
}

TEST_F(Race, AsynchronousCopiesCompleteLate) {
  const std::string copy = "cp.async.ca.shared.global [%sT], [%inT], 4;",
                    commit = "cp.async.commit_group;",
                    read = "ld.shared.b32 %r0, [%sT];";
  auto wait = [](int groups) {
    return "cp.async.wait_group " + std::to_string(groups) + ";";
  };
  for (const std::string &enough : {commit + wait(0), commit + commit + wait(1),
                                    std::string("cp.async.wait_all;")})
    EXPECT_TRUE(passes(run(std::string(copy).append(enough).append(read))))
        << enough;
  for (const std::string &tooLittle :
       {commit, wait(0), commit + wait(1), commit + "bar.sync 0;"})
    EXPECT_TRUE(fails(run(std::string(copy).append(tooLittle).append(read)),
                      failed, "has not been waited for"))
        << tooLittle;
  EXPECT_TRUE(fails(run(copy + "st.shared.b32 [%sT], 0;"), failed,
                    "premature shared write"));

  // Another thread needs a barrier after the wait; one before does not do.
  std::string start = withPartner(32), readOther = "ld.shared.b32 %r0, [%r1];",
              barrier = "bar.sync 0;";
  EXPECT_TRUE(passes(
      run(start + copy + commit + wait(0) + barrier + readOther, twoWarps)));
  EXPECT_TRUE(fails(
      run(start + copy + commit + barrier + wait(0) + readOther, twoWarps),
      failed, "premature"));
  EXPECT_TRUE(
      fails(run(withPartner(1) + copy + commit + barrier + wait(0) + readOther),
            failed, "race"));
  // A copy may land at once, so its buffer must be free when it is issued.
  EXPECT_TRUE(fails(run(withPartner(1) + readOther + copy), failed,
                    "thread 1 read there"));
  EXPECT_TRUE(fails(run("cp.async.ca.shared.global [%sT], [%inT], 4, %t;"),
                    CUDA_ERROR_ILLEGAL_INSTRUCTION, "source size"));
}

} // namespace
