//===- MicroKernel.cpp - Products of f32, of bf16 and of codes ------------===//

#include "MicroKernel.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;

Tile MicroKernel::multiply(Function &f, Tile sums, TileRows rows, Memory panel,
                           Val depth, int64_t, Memory, Fetch fetch) const {
  int64_t width = f.isa.getPanelWidth();
  sums.values =
      f.e.loop(0, depth, depthUnroll, sums.values, [&](Val k, Vals carried) {
        Tile tile(sums.shape, std::move(carried));
        fetch(k);
        for (int64_t step = 0; step < depthUnroll; ++step)
          add(f, tile,
              rows.start + k * rows.depthStride + step * rows.depthStride,
              rows.rowStride, panel + k * width + step * width);
        return tile.values;
      });
  return sums;
}

/// The same bits, as a vector of `element`.
static Val reinterpret(Val vector, mlir::Type element) {
  int64_t bits =
      vector.getLanes() * vector.getElement().getIntOrFloatBitWidth();
  auto type =
      mlir::VectorType::get(bits / element.getIntOrFloatBitWidth(), element);
  return {vector.builder, vector.builder->createOrFold<mlir::vector::BitCastOp>(
                              type, vector.value)};
}

/// Calls an x86 intrinsic whose result is like `like`. `extension` is what it
/// needs, if anything.
static Val call(Function &f, StringRef extension, StringRef name, Val like,
                ArrayRef<Val> operands) {
  Emitter &e = f.e;
  if (!extension.empty())
    f.extension = extension;
  SmallVector<mlir::Value> values(operands.begin(), operands.end());
  return e.wrap(
      LLVM::CallIntrinsicOp::create(e, like.value.getType(),
                                    e.getStringAttr("llvm.x86." + name), values)
          .getResult(0));
}

/// Runs `dot` on each sum, with its row's word and its vector of `right`.
static void addWords(Function &f, Tile &sums, Memory column, int64_t stride,
                     ArrayRef<Val> right,
                     function_ref<Val(Val sum, Val left, Val right)> dot) {
  Val *sum = sums.values.begin();
  for (int64_t row = 0; row < sums.shape.rows; ++row) {
    Val left = (column.as(f.e.getI32Type()) + row * stride)
                   .load()
                   .broadcast(f.isa.lanes);
    for (Val vector : right) {
      *sum = dot(*sum, left, vector);
      ++sum;
    }
  }
}

static Vals loadWords(Function &f, Memory row, const Tile &sums) {
  return Tile::load(f, {1, sums.shape.vectors}, row.as(f.e.getI32Type()), 0)
      .values;
}

//===----------------------------------------------------------------------===//
// bf16
//===----------------------------------------------------------------------===//

Val cpu::pairUp(Function &f, Val even, Val odd) {
  int64_t lanes = f.isa.lanes;
  Val like =
      kernel::makeConstant(f.e, f.e.getBF16Type(), 0).broadcast(2 * lanes);
  Val halves = reinterpret(
      call(f, "avx512bf16", "avx512bf16.cvtne2ps2bf16.512", like, {odd, even}),
      f.e.getI16Type());
  SmallVector<int64_t> order;
  for (int64_t i = 0; i < lanes; ++i)
    order.append({i, lanes + i});
  return reinterpret(pickLanes(halves, halves, order), f.e.getF32Type());
}

namespace {
struct Bf16MicroKernel final : MicroKernel {
  Bf16MicroKernel() { perWord = 2; }

  void convert(Function &f, Memory floats, Val depth, int64_t,
               Memory row) const override {
    Emitter &e = f.e;
    int64_t lanes = f.isa.lanes;
    e.loop(0, 2 * depth, lanes, [&](Val i) {
      Val x = (floats + i).load(lanes);
      Val like = kernel::makeConstant(e, e.getBF16Type(), 0).broadcast(lanes);
      (row.as(e.getI16Type()) + i)
          .store(f.isa.hasBf16 ? call(f, "avx512bf16",
                                      "avx512bf16.cvtneps2bf16.512", like, x)
                               : toStorage(x, e.getBF16Type()));
    });
  }

  void add(Function &f, Tile &sums, Memory column, int64_t stride,
           Memory row) const override {
    Emitter &e = f.e;
    addWords(f, sums, column, stride, loadWords(f, row, sums),
             [&](Val sum, Val a, Val b) {
               if (f.isa.hasBf16)
                 return call(f, "avx512bf16", "avx512bf16.dpbf16ps.512", sum,
                             {sum, reinterpret(b, e.getBF16Type()),
                              reinterpret(a, e.getBF16Type())});
               auto high = [&](Val x) {
                 return reinterpret(x & -65536, e.getF32Type());
               };
               sum = multiplyAdd(high(a), high(b), sum);
               return multiplyAdd(high(a << 16), high(b << 16), sum);
             });
  }
};

//===----------------------------------------------------------------------===//
// Codes
//===----------------------------------------------------------------------===//

/// Weights are unsigned, and activations signed. Each group of a row has a
/// scale of its own, and a sum for the weights' zero to multiply. Those two
/// follow the row's words.
struct Int8MicroKernel final : MicroKernel {
  Int8MicroKernel(int64_t bits, int64_t group) : bits(bits) {
    perWord = 4;
    unit = group / perWord;
  }

  kernel::CodedPanel getLayout(Function &f) const {
    return {unit * perWord, f.isa.getPanelWidth(), bits};
  }
  Val getPanelOffset(Function &f, Val k) const override {
    return k * (getLayout(f).getBytes() / 4) / unit;
  }
  int64_t getRowLength(int64_t chunk) const override {
    return chunk + 2 * (chunk / unit);
  }
  void convert(Function &f, Memory floats, Val depth, int64_t chunk,
               Memory row) const override;
  Tile multiply(Function &f, Tile sums, TileRows rows, Memory panel, Val depth,
                int64_t chunk, Memory spare, Fetch fetch) const override;

  void addTurn(Function &f, Tile &counts, TileRows rows, Memory codes) const;
  void addGroup(Function &f, const Tile &counts, TileRows factors, Memory group,
                Memory sums) const;

  int64_t bits;
};
} // namespace

void Int8MicroKernel::convert(Function &f, Memory floats, Val depth,
                              int64_t chunk, Memory row) const {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes, group = unit * perWord;
  e.loop(0, depth / unit, 1, [&](Val number) {
    Memory own = floats + number * group;
    // The bits of magnitudes sort as they do, with NaN last.
    Val zeros = kernel::makeConstant(e, e.getI32Type(), 0).broadcast(lanes);
    Val largest = e.loop(0, group, lanes, zeros, [&](Val i, Vals most) -> Vals {
      return {maximum(most[0],
                      (own + i).as(e.getI32Type()).load(lanes) & INT32_MAX)};
    })[0];
    Val scale = maximum(reduceLanes(nn::Reduction::Max, largest)
                            .convert<arith::BitcastOp>(e.getF32Type()),
                        1e-30) /
                127;
    Val factor = 1.0 / scale;
    Val sum = e.loop(0, group, lanes, e.real(0, lanes),
                     [&](Val i, Vals sums) -> Vals {
                       // Adding this leaves the nearest integer in the low
                       // bits.
                       constexpr double shifter = 0x1.8p23;
                       Val shifted = (own + i).load(lanes) * factor + shifter;
                       (row.as(e.getI8Type()) + (number * group + i))
                           .store(reinterpret(shifted, e.getI32Type())
                                      .convert<arith::TruncIOp>(e.getI8Type()));
                       return {sums[0] + (shifted - shifter)};
                     })[0];
    (row + (chunk + 2 * number)).store(scale);
    (row + (chunk + 2 * number + 1))
        .store(reduceLanes(nn::Reduction::Sum, sum));
  });
}

/// `sum`, plus the products of the four `unsignedBytes` and `signedBytes` of
/// each lane.
static Val dotBytes(Function &f, Val sum, Val signedBytes, Val unsignedBytes) {
  Emitter &e = f.e;
  if (f.isa.hasVnni)
    return call(f, "avx512vnni", "avx512.vpdpbusd.512", sum,
                {sum, reinterpret(unsignedBytes, e.getI8Type()),
                 reinterpret(signedBytes, e.getI8Type())});
  // The instruction for pairs of bytes would saturate.
  Val a = reinterpret(signedBytes, e.getI16Type()),
      b = reinterpret(unsignedBytes, e.getI16Type());
  Val eight =
      kernel::makeConstant(e, e.getI16Type(), 8).broadcast(a.getLanes());
  StringRef name = f.isa.lanes == 16 ? "avx512.pmaddw.d.512" : "avx2.pmadd.wd";
  sum = sum + call(f, "", name, sum,
                   {(a << 8).apply<arith::ShRSIOp>(eight), b & 255});
  return sum + call(f, "", name, sum, {a.apply<arith::ShRSIOp>(eight), b >> 8});
}

void Int8MicroKernel::addTurn(Function &f, Tile &counts, TileRows rows,
                              Memory codes) const {
  int64_t perByte = 8 / bits;
  for (int64_t step = 0; step < depthUnroll; ++step) {
    Vals right =
        loadWords(f, codes + step / perByte * f.isa.getPanelWidth(), counts);
    for (Val &words : right)
      words = bits == 8 ? words : (words >> step % 2 * 4) & 0x0f0f0f0f;
    addWords(f, counts, rows.start + step, rows.rowStride, right,
             [&](Val sum, Val a, Val b) { return dotBytes(f, sum, a, b); });
  }
}

/// The floats stay in memory, since the integers fill the registers.
void Int8MicroKernel::addGroup(Function &f, const Tile &counts,
                               TileRows factors, Memory group,
                               Memory sums) const {
  Emitter &e = f.e;
  kernel::CodedPanel layout = getLayout(f);
  int64_t lanes = f.isa.lanes;
  for (int64_t column = 0; column < layout.width; column += lanes) {
    Val scales = (group + (layout.getScalesOffset() / 4 + column)).load(lanes);
    Val zeros = (group.as(e.getI8Type()) + (layout.getZerosOffset() + column))
                    .load(lanes)
                    .convert<arith::ExtUIOp>(e.getI32Type())
                    .convert<arith::SIToFPOp>(e.getF32Type());
    for (int64_t row = 0; row < counts.shape.rows; ++row) {
      Memory own = factors.start + row * factors.rowStride,
             sum = sums + (row * layout.width + column);
      Val count = counts.values[row * counts.shape.vectors + column / lanes];
      Val exact = multiplyAdd(-zeros, (own + 1).load(),
                              count.convert<arith::SIToFPOp>(e.getF32Type()));
      sum.store(multiplyAdd(exact * own.load(), scales, sum.load(lanes)));
    }
  }
}

Tile Int8MicroKernel::multiply(Function &f, Tile sums, TileRows rows,
                               Memory panel, Val depth, int64_t chunk,
                               Memory spare, Fetch fetch) const {
  Emitter &e = f.e;
  int64_t width = f.isa.getPanelWidth();
  sums.store(spare, width);
  e.loop(0, depth / unit, 1, [&](Val number) {
    Memory group = panel + number * (getLayout(f).getBytes() / 4);
    Vals zeros(
        sums.values.size(),
        kernel::makeConstant(e, e.getI32Type(), 0).broadcast(f.isa.lanes));
    Tile counts(sums.shape,
                e.loop(0, unit, depthUnroll, zeros, [&](Val k, Vals carried) {
                  Tile tile(sums.shape, std::move(carried));
                  fetch(number * unit + k);
                  addTurn(f, tile,
                          {rows.start + (number * unit + k), rows.rowStride, 1},
                          group + k * (width * bits / 8));
                  return tile.values;
                }));
    addGroup(f, counts, {rows.start + (chunk + 2 * number), rows.rowStride, 1},
             group, spare);
  });
  return Tile::load(f, sums.shape, spare, width);
}

std::unique_ptr<MicroKernel> MicroKernel::of(kernel::MatMulOp op) {
  if (kernel::FormatAttr format = op.getFormatAttr();
      format && format.getBits())
    return std::make_unique<Int8MicroKernel>(format.getBits(),
                                             format.getRows());
  if (op.getPacked() && nn::getElement(op.getPacked()).isBF16())
    return ofBf16();
  return std::make_unique<MicroKernel>();
}

std::unique_ptr<MicroKernel> MicroKernel::ofBf16() {
  return std::make_unique<Bf16MicroKernel>();
}
