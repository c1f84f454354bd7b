// wgmma's values in every layout, and the fences and waits that it needs.

#include "Harness.h"

#include <bit>
#include <cstring>

namespace {

using std::to_string;

constexpr Shape warpgroup = {.threads = 128};

const std::string fence = "wgmma.fence.sync.aligned;",
                  commit = "wgmma.commit_group.sync.aligned;",
                  wait = "wgmma.wait_group.sync.aligned 0;",
                  spareOne = "wgmma.wait_group.sync.aligned 1;",
                  proxy = "fence.proxy.async;", sync = "bar.sync 0;";

/// Small integers, whose products and sums are exact in every type.
int aValue(unsigned m, unsigned k) {
  return static_cast<int>((m * 31 + k * k * 7 + m * k) % 13) - 6;
}
int bValue(unsigned n, unsigned k) {
  return static_cast<int>((n * n + k * 5 + n / 11 * k) % 11) - 5;
}

uint32_t bitsOf(int value, const std::string &type) {
  auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (type == "f16")
    return value ? (bits >> 16 & 0x8000) |
                       (((bits & 0x7FFFFFFF) >> 13) - (112 << 10))
                 : 0;
  return type == "bf16" ? bits >> 16 : bits;
}

/// An operand as a grid of atoms, 8 rows of `span` bytes each, with gaps.
struct Layout {
  unsigned span = 16;
  bool transposed = false;

  static constexpr unsigned kStep = 1024;
  unsigned mnStep() const { return transposed ? 3072 : 2048; }
  /// A wide atom holds several products' worth of k. This uses the last.
  unsigned skipped() const { return transposed || span == 16 ? 0 : span - 32; }

  unsigned offset(unsigned mn, unsigned k, unsigned size) const {
    unsigned row = transposed ? k : mn,
             byte = skipped() + (transposed ? mn : k) * size;
    unsigned atom = transposed ? row / 8 * kStep + byte / span * mnStep()
                               : row / 8 * mnStep() + byte / span * kStep;
    return atom + row % 8 * span + (byte % span ^ row % 8 * span / 128 * 16);
  }

  /// Lacks the operand's address.
  uint64_t descriptor() const {
    uint64_t leading = kStep, stride = mnStep(),
             mode = span == 128  ? 1
                    : span == 64 ? 2
                    : span == 32 ? 3
                                 : 0;
    if (transposed && span > 16)
      std::swap(leading, stride);
    return skipped() / 16 | leading / 16 << 16 | stride / 16 << 32 | mode << 62;
  }
};

struct Product {
  std::string type = "bf16", sum = "f32";
  Layout a, b;
  bool aInRegisters = false;
  unsigned width = 72;
  int scaleD = 1, scaleA = 1, scaleB = 1;
};

class Wgmma : public HopperHarness {
protected:
  static constexpr unsigned bStart = 24576, imageBytes = 57344;

  /// The image of shared memory, and then each thread's fragment of A.
  static std::vector<uint8_t> inputFor(const Product &p) {
    unsigned size = p.type == "tf32" ? 4 : 2;
    std::vector<uint8_t> image(imageBytes + 128 * 16, 0xFF);
    auto put = [&](unsigned offset, int value) {
      uint32_t bits = bitsOf(value, p.type);
      std::memcpy(&image.at(offset), &bits, size);
    };
    for (unsigned k = 0; k < 32 / size; ++k) {
      for (unsigned m = 0, byte = k * size; m < 64; ++m) {
        unsigned thread = m / 16 * 32 + m % 8 * 4 + byte % 16 / 4,
                 word = byte / 16 * 2 + m / 8 % 2;
        put(p.aInRegisters ? imageBytes + thread * 16 + word * 4 + byte % 4
                           : p.a.offset(m, k, size),
            aValue(m, k));
      }
      for (unsigned n = 0; n < p.width; ++n)
        put(bStart + p.b.offset(n, k, size), bValue(n, k));
    }
    return image;
  }

  /// Every sum starts as 3. Register i of each thread goes to row i of `out`.
  static std::string kernelFor(const Product &p, unsigned registers) {
    std::string list, before, after;
    uint32_t three = bitsOf(3, p.sum) * (p.sum == "f16" ? 0x10001 : 1);
    for (unsigned i = 0; i < registers; ++i) {
      std::string name = "%c" + to_string(i);
      list += (i ? ", " : "") + name;
      before += "mov.b32 " + name + ", " + to_string(three) + ";";
      after += "st.b32 [%outT+" + to_string(i * 512) + "], " + name + ";";
    }
    std::string flags = p.aInRegisters ? "" : ", " + to_string(p.a.transposed);
    flags = p.type == "tf32" ? "" : flags + ", " + to_string(p.b.transposed);
    return ".reg .b32 %c<128>; mov.u32 %r8, dynamic; setp.eq.u32 %p0, %t, 0;"
           "@%p0 mbarrier.init.shared.b64 [%s], 1; @%p0 "
           "mbarrier.arrive.expect_tx.shared.b64 _, [%s], 57344;"
           "@%p0 "
           "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
           "[%r8], [%in], 57344, [%s];" +
           sync + waitFor("%s", "0") +
           "mad.wide.u32 %d0, %t, 16, %in; ld.v4.b32 {%r0, %r1, %r2, %r3}, "
           "[%d0+57344];"
           "shr.u32 %r8, %r8, 4; cvt.u64.u32 %d2, %r8; add.u64 %d0, %d2, " +
           to_string(p.a.descriptor()) + "U; add.u64 %d1, %d2, " +
           to_string(p.b.descriptor() + bStart / 16) + "U;" + before + fence +
           "wgmma.mma_async.sync.aligned.m64n" + to_string(p.width) +
           (p.type == "tf32" ? "k8." : "k16.") + p.sum + "." + p.type + "." +
           p.type + " {" + list + "}, " +
           (p.aInRegisters ? "{%r0, %r1, %r2, %r3}" : "%d0") + ", %d1, " +
           to_string(p.scaleD) + ", " + to_string(p.scaleA) + ", " +
           to_string(p.scaleB) + flags + ";" + commit + wait + after;
  }

  void checkValues(const Product &p) {
    unsigned perWord = p.sum == "f16" ? 2 : 1,
             registers = p.width / 2 / perWord,
             depth = p.type == "tf32" ? 8 : 16;
    resetTo(inputFor(p), registers * 512);
    ASSERT_TRUE(passes(check(kernelFor(p, registers))));
    ASSERT_EQ(cuFuncSetAttribute(
                  function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  imageBytes),
              CUDA_SUCCESS);
    ASSERT_TRUE(passes(launch({1, 128, imageBytes})));
    std::vector<uint32_t> expected(registers * 128);
    for (unsigned m = 0; m < 64; ++m) {
      for (unsigned n = 0; n < p.width; ++n) {
        int sum = 3 * p.scaleD;
        for (unsigned k = 0; k < depth; ++k)
          sum += p.scaleA * p.scaleB * aValue(m, k) * bValue(n, k);
        unsigned thread = m / 16 * 32 + m % 8 * 4 + n % 8 / 2,
                 element = n / 8 * 4 + m / 8 % 2 * 2 + n % 2;
        expected[element / perWord * 128 + thread] |= bitsOf(sum, p.sum)
                                                      << element % perWord * 16;
      }
    }
    EXPECT_EQ(output(expected.size()), expected);
  }
};

TEST_F(Wgmma, EveryLayout) {
  for (const char *type : {"bf16", "f16", "tf32"}) {
    for (unsigned span : {16, 32, 64, 128}) {
      // Bit 0 transposes A and bit 1 transposes B, which tf32 does not allow.
      for (int flips = 0; flips < (type[0] == 't' ? 1 : 4); ++flips) {
        SCOPED_TRACE(testing::Message() << type << " " << span << " " << flips);
        checkValues({.type = type,
                     .a = {2048 / span, flips % 2 > 0},
                     .b = {span, flips > 1}});
      }
    }
  }
}

TEST_F(Wgmma, AInRegisters) {
  checkValues({.b = {128, true}, .aInRegisters = true, .width = 256});
  EXPECT_EQ(counter("mma_multiply_adds"), 64U * 256 * 16);
  checkValues({.type = "f16", .b = {64}, .aInRegisters = true, .width = 8});
  checkValues({.type = "tf32", .b = {32}, .aInRegisters = true});
}

TEST_F(Wgmma, ScalesAndHalfSums) {
  checkValues({.scaleD = 0});
  checkValues({.scaleA = -1});
  checkValues({.scaleB = -1});
  checkValues({.scaleA = -1, .scaleB = -1});
  checkValues({.type = "f16", .sum = "f16"});
}

// In the tests of synchronisation, %d0 describes the first 2,048 bytes of %s,
// in which thread T owns the 16 bytes at %r8. B is the first 256 of them.
const std::string describe =
                      "shr.u32 %r8, %s, 4; cvt.u64.u32 %d0, %r8; or.b64 %d0, "
                      "%d0, 0x1000080000;"
                      "mad.lo.u32 %r8, %t, 16, %s; setp.lt.u32 %p0, %t, 32;",
                  fill = "st.shared.v4.b32 [%r8], {0, 0, 0, 0};",
                  ready = describe + fill + proxy + sync,
                  use = "st.b32 [%outT], %r0;";

std::string product(const std::string &a = "%d0",
                    const std::string &sums = "{%r0, %r1, %r2, %r3}") {
  return "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 " + sums + ", " +
         a + ", %d0, 0, 1, 1;";
}

TEST_F(Wgmma, SumsAreTruncated) {
  // 2^26 + 8 * 1 * 0.875 lies between 2^26 and 2^26 + 8.
  ASSERT_TRUE(passes(run(
      describe +
          "mov.b32 %r9, 0x3F600000; st.shared.v4.b32 [%r8], {%r9, %r9, %r9, "
          "%r9};" +
          proxy + sync +
          "mov.b32 %r4, 0x3F800000; mov.b32 %r0, 0x4C800000; "
          "wgmma.fence.sync.aligned;"
          "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%r0, %r1, %r2, "
          "%r3}, {%r4, %r4, %r4, %r4}, %d0, 1, 1, 1;"
          "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" +
          use,
      warpgroup)));
  EXPECT_EQ(output(1)[0], 0x4C800000U);
}

TEST_F(Wgmma, AccumulatorsNeedAWait) {
  auto then = [&](const std::string &rest) {
    return run(ready + fence + product() + rest, warpgroup);
  };
  std::string other = product("%d0", "{%r4, %r5, %r6, %r7}"),
              copy = "mov.b32 %r9, %r0;", useCopy = "add.f32 %r9, %r9, %r9;";
  const std::string fullWaits[] = {
      commit + wait + use, product() + commit + wait + use,
      commit + other + commit + spareOne + use, copy + commit + wait + useCopy};
  for (const std::string &enough : fullWaits)
    EXPECT_TRUE(passes(then(enough))) << enough;
  const std::string shortWaits[] = {
      commit + use,
      wait + use,
      commit + spareOne + use,
      commit + sync + use,
      commit + product() + commit + spareOne + use,
      copy + useCopy,
      commit + "mov.b32 %r0, 0;",
      product("{%r0, %r1, %r2, %r3}", "{%r4, %r5, %r6, %r7}")};
  for (const std::string &tooLittle : shortWaits)
    EXPECT_TRUE(
        fails(then(tooLittle), failed,
              "premature use of an accumulator: the wgmma at PTX line 2"))
        << tooLittle;
}

TEST_F(Wgmma, FragmentsNeedAWait) {
  std::string issue = ready + fence + product("{%r4, %r5, %r6, %r7}") + commit,
              write = "add.u32 %r5, %t, 1;";
  EXPECT_TRUE(passes(run(issue + wait + write, warpgroup)));
  EXPECT_TRUE(fails(run(issue + write, warpgroup), failed,
                    "premature write to a fragment of A"));
}

TEST_F(Wgmma, SharedOperandsNeedAWait) {
  std::string issue = ready + fence + product() + commit,
              text = "the wgmma at PTX line 2 reads there";
  EXPECT_TRUE(passes(run(issue + wait + fill, warpgroup)));
  EXPECT_TRUE(fails(run(issue + sync + fill, warpgroup), failed, text));
  EXPECT_TRUE(
      fails(run(issue + spareOne + sync + fill, warpgroup), failed, text));

  // One warpgroup's wait says nothing of another's product.
  std::string both = describe + "setp.lt.u32 %p1, %t, 128; @%p1 " + fill +
                     proxy + sync + fence + product() + commit + wait;
  EXPECT_TRUE(passes(run(both + sync + fill, {.threads = 256})));
  EXPECT_TRUE(
      fails(run(both + "@!%p1 st.shared.b32 [%s], 0;", {.threads = 256}),
            failed, text));
}

TEST_F(Wgmma, SharedOperandsNeedAProxyFence) {
  auto after = [&](const std::string &before) {
    return run(describe + before + fence + product(), warpgroup);
  };
  EXPECT_TRUE(passes(after(fill + proxy + sync)));
  EXPECT_TRUE(passes(after(fill + sync + proxy)));
  // A warp reads only its own rows of A.
  EXPECT_TRUE(passes(after(fill + proxy + sync + "@!%p0 " + fill + proxy)));
  const std::string unfenced[] = {fill + sync, proxy + fill + sync,
                                  fill + "@%p0 " + proxy + sync};
  for (const std::string &before : unfenced)
    EXPECT_TRUE(fails(after(before), failed, "unfenced shared read")) << before;
  EXPECT_TRUE(fails(after(fill + proxy), failed, "race"));
  EXPECT_TRUE(fails(after(""), failed, "uninitialised"));

  std::string copy = "cp.async.cg.shared.global [%r8], [%in], 16;";
  EXPECT_TRUE(passes(after(copy + "cp.async.wait_all;" + sync)));
  EXPECT_TRUE(fails(after(copy + sync), failed, "the cp.async at PTX line 2"));
}

TEST_F(Wgmma, RegistersNeedAFence) {
  std::string scale = "add.f32 %r1, %r1, %r1;",
              first = fence + product() + commit + wait;
  EXPECT_TRUE(passes(run(ready + first + scale + first, warpgroup)));
  const std::string unfenced[] = {
      product(), first + scale + product(),
      fence + scale + product("{%r0, %r1, %r2, %r3}", "{%r4, %r5, %r6, %r7}")};
  for (const std::string &rest : unfenced)
    EXPECT_TRUE(
        fails(run(ready + rest, warpgroup), failed, "expected a wgmma.fence"))
        << rest;
}

TEST_F(Wgmma, NeedsAUniformWarpgroup) {
  constexpr CUresult illegal = CUDA_ERROR_ILLEGAL_INSTRUCTION;
  std::string start = ready + fence;
  EXPECT_TRUE(fails(run(start + product(), {.threads = 96}), illegal,
                    "a whole warpgroup"));
  EXPECT_TRUE(fails(run(start + "@%p0 " + product(), warpgroup), failed,
                    "divergent wgmma"));
  EXPECT_TRUE(
      fails(run(start + "@%p0 add.u64 %d0, %d0, 1;" + product(), warpgroup),
            illegal, "the same descriptors"));
  EXPECT_TRUE(fails(
      run(start + "or.b64 %d0, %d0, 0x2000000000000;" + product(), warpgroup),
      illegal, "base offset"));
  EXPECT_TRUE(
      fails(run(start + "add.u64 %d0, %d0, 256;" + product(), warpgroup),
            CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds shared"));
}

} // namespace
