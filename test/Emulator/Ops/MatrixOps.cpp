// The tensor-core instructions: ldmatrix, stmatrix, movmatrix, mma and wmma.
//
// A fragment is a list of tiles, one register each. A tile has 8 rows of four
// 32-bit words, and lane L holds word L % 4 of row L / 4:
//
//   A, 16 x K:  | 0 2 |     B transposed, 8 x K:  | 0 1 |
//               | 1 3 |
//
// The 16 x 8 accumulator gives lane L columns 2 * (L % 4) and the next, of row
// L / 4 and then of row L / 4 + 8.

#include "Machine/Request.h"
#include "Ops/Fragments.h"
#include "Ops/Ops.h"

#include <cstring>

using namespace emu;

/// Transposes a tile of 8 x 8 16-bit elements.
static Row transposed(const Row &tile) {
  Row result;
  for (unsigned lane = 0; lane < warpSize; ++lane) {
    unsigned source = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
    result[lane] = (tile[source] >> shift & 0xFFFF) |
                   (tile[source + 4] >> shift & 0xFFFF) << 16;
  }
  return result;
}

static void runLoadMatrix(Warp &warp, const Instruction &in, LaneMask lanes) {
  requireFullWarp(lanes);
  Request request(warp, in, Space::Shared, Access::Read, 16);
  request.locate(in.addresses[0]);
  unsigned lane = 0;
  for (RowId row : in.rows) {
    uint32_t words[warpSize];
    for (unsigned word = 0; word < warpSize; word += 4)
      std::memcpy(&words[word], request.read(lane++), 16);
    Row tile;
    for (unsigned word = 0; word < warpSize; ++word)
      tile[word] = words[word];
    warp[row] = in.modes.flag ? transposed(tile) : tile;
  }
  request.count();
}

static void runStoreMatrix(Warp &warp, const Instruction &in, LaneMask lanes) {
  requireFullWarp(lanes);
  Request request(warp, in, Space::Shared, Access::Write, 16);
  request.locate(in.addresses[0]);
  unsigned lane = 0;
  for (RowId row : in.rows) {
    Row tile = in.modes.flag ? transposed(warp[row]) : warp[row];
    uint32_t words[warpSize];
    for (unsigned word = 0; word < warpSize; ++word)
      words[word] = tile[word];
    for (unsigned word = 0; word < warpSize; word += 4)
      request.write(lane++, reinterpret_cast<uint8_t *>(&words[word]));
  }
  request.count();
}

static void decodeMatrixTransfer(Statement &s) {
  bool isLoad = s.opcode == "ldmatrix";
  if (!isLoad)
    s.needTarget(Target::Sm90);
  takeSyncAligned(s);
  s.needOneOf("m8n8");
  s.takeType("b16");
  s.in.modes.flag = s.take("trans");
  unsigned tiles = 1U << s.needOneOf("x1 x2 x4");
  if (isLoad)
    s.destVector(b32Type, tiles);
  s.in.addresses[0] = s.sharedAddress(!s.take("shared shared::cta"));
  if (!isLoad)
    s.sourceVector(b32Type, tiles);
  s.in.run = isLoad ? runLoadMatrix : runStoreMatrix;
}

static void decodeMoveMatrix(Statement &s) {
  takeSyncAligned(s);
  s.needOneOf("m8n8");
  s.needOneOf("trans");
  s.takeType("b16");
  s.dest(b32Type);
  s.source(b32Type);
  s.in.run = [](Warp &warp, const Instruction &in, LaneMask lanes) {
    requireFullWarp(lanes);
    warp[in.rows[0]] = transposed(warp[in.rows[1]]);
  };
}

/// `Tiles` is the number of registers in B. The sum runs over k in an order of
/// its own, the same for A and B.
template <typename Input, unsigned Tiles>
static void runMma(Warp &warp, const Instruction &in, LaneMask lanes) {
  requireFullWarp(lanes);
  constexpr size_t parts = size_t{Tiles} * Input::perWord, depth = parts * 4;
  size_t accumulators = in.modes.type.is(Format::F16) ? 2 : 4;
  const RowId *aRows = &in.rows[accumulators],
              *bRows = aRows + size_t{2} * Tiles;

  float a[parts][2][warpSize], b[parts][4][8];
  for (unsigned part = 0; part < parts; ++part) {
    unsigned tile = part / Input::perWord, element = part % Input::perWord;
    for (unsigned half = 0; half < 2; ++half) {
      const Row &words = warp[aRows[2 * tile + half]];
      for (unsigned lane = 0; lane < warpSize; ++lane)
        a[part][half][lane] = Input::at(words[lane], element);
    }
    const Row &words = warp[bRows[tile]];
    for (unsigned word = 0; word < 4; ++word)
      for (unsigned n = 0; n < 8; ++n)
        b[part][word][n] = Input::at(words[n * 4 + word], element);
  }

  using Vector = float __attribute__((vector_size(32)));
  Product product;
  for (unsigned m = 0; m < 16; ++m) {
    Vector sum = {};
    for (unsigned k = 0; k < depth; ++k) {
      Vector row;
      std::memcpy(&row, b[k / 4][k % 4], sizeof row);
      sum += a[k / 4][m / 8][m % 8 * 4 + k % 4] * row;
    }
    std::memcpy(product[m], &sum, sizeof sum);
  }
  accumulate(warp, in.modes.type, product, in.rows.data(), bRows + Tiles);
  countProduct(warp, depth * 16 * 8);
}

template <typename Input>
static Handler mmaHandler(unsigned tiles) {
  return tiles == 1 ? runMma<Input, 1> : runMma<Input, 2>;
}

static void decodeMma(Statement &s) {
  takeSyncAligned(s);
  unsigned depth = 4U << s.needOneOf("m16n8k4 m16n8k8 m16n8k16 m16n8k32");
  s.require(s.needOneOf("row col") == 0 && s.needOneOf("row col") == 1,
            ".row.col");
  Type sum = s.takeMainType("f32 f16 s32");
  std::string_view inputs = !sum.isFloat() ? "s8"
                            : sum.isHalf() ? "f16"
                                           : "f16 bf16 tf32";
  Type input = s.takeType(inputs);
  s.require(s.takeType(inputs).format == input.format, "A and B of one type");
  s.takeType(!sum.isFloat() ? "s32" : sum.isHalf() ? "f16" : "f32");
  unsigned tiles = depth * input.bits / 128,
           accumulators = sum.isHalf() ? 2 : 4;
  s.require(tiles == 1 || tiles == 2, "a shape that suits the type");

  Type accumulator = sum.isHalf() ? b32Type : sum;
  s.destVector(accumulator, accumulators);
  s.sourceVector(b32Type, size_t{2} * tiles);
  s.sourceVector(b32Type, tiles);
  s.sourceVector(accumulator, accumulators);
  s.in.run = input.is(Format::F16)    ? mmaHandler<F16Input>(tiles)
             : input.is(Format::BF16) ? mmaHandler<BF16Input>(tiles)
             : input.is(Format::TF32) ? mmaHandler<TF32Input>(tiles)
                                      : mmaHandler<S8Input>(tiles);
}

// The layout of a wmma fragment is not specified. Here lane L holds elements
// 8 * L to 8 * L + 7 of the 16 x 16 matrix, in row-major order.

/// `flag` is set for a column-major matrix. The last row is the stride.
template <Access::Kind Kind>
static void runFragmentTransfer(Warp &warp, const Instruction &in,
                                LaneMask lanes) {
  requireFullWarp(lanes);
  unsigned size = in.modes.type.bytes(), perWord = 4 / size;
  for (unsigned i = 0; i < 8; ++i) {
    Request request(warp, in, in.space, Kind, size);
    request.locate(in.addresses[0]);
    for (unsigned lane = 0; lane < warpSize; ++lane) {
      Bits stride = b32Type.extend(warp[in.rows.back()][lane]);
      Bits row = lane / 2, column = lane % 2 * 8 + i;
      request.addresses[lane] += size * (in.modes.flag ? column * stride + row
                                                       : row * stride + column);
      uint8_t *element =
          reinterpret_cast<uint8_t *>(&warp[in.rows[i / perWord]][lane]) +
          size_t{i % perWord} * size;
      if (Kind == Access::Read)
        std::memcpy(element, request.read(lane), size);
      else
        request.write(lane, element);
    }
    request.count();
  }
}

static void runFragmentProduct(Warp &warp, const Instruction &in,
                               LaneMask lanes) {
  requireFullWarp(lanes);
  auto input = [&](unsigned first, unsigned row, unsigned column) {
    return BF16Input::at(
        warp[in.rows[first + column % 8 / 2]][row * 2 + column / 8],
        column % 2);
  };
  Row results[8];
  for (unsigned i = 0; i < 8; ++i) {
    for (unsigned lane = 0; lane < warpSize; ++lane) {
      float sum = 0;
      for (unsigned k = 0; k < 16; ++k)
        sum += input(8, lane / 2, k) * input(12, k, lane % 2 * 8 + i);
      results[i][lane] =
          fromFloat(addTruncating(asFloat(warp[in.rows[16 + i]][lane]), sum));
    }
  }
  for (unsigned i = 0; i < 8; ++i)
    warp[in.rows[i]] = results[i];
  countProduct(warp, 16 * 16 * 16);
}

static void decodeWmma(Statement &s) {
  takeSyncAligned(s);
  s.needOneOf("m16n16k16");
  s.in.modes.flag = s.needOneOf("row col");
  if (s.take("mma")) {
    s.needOneOf("row col");
    for (std::string_view type : {"f32", "bf16", "bf16", "f32"})
      s.takeType(type);
    s.destVector(f32Type, 8);
    s.sourceVector(b32Type, 4);
    s.sourceVector(b32Type, 4);
    s.sourceVector(f32Type, 8);
    s.in.run = runFragmentProduct;
    return;
  }
  bool stores = s.needOneOf("load store");
  bool isInput = !stores && s.take("a b");
  if (!isInput)
    s.needOneOf(stores ? "d" : "c");
  Type type = s.takeMainType(isInput ? "bf16" : "f32");
  s.takeSpace("global shared shared::cta");
  s.noteAccess(type.bytes());
  if (!stores)
    s.destVector(b32Type, isInput ? 4 : 8);
  s.in.addresses[0] = s.address(s.in.space);
  if (stores)
    s.sourceVector(f32Type, 8);
  if (s.hasOperand())
    s.source(b32Type);
  else
    s.constant(16);
  s.in.run = stores ? runFragmentTransfer<Access::Write>
                    : runFragmentTransfer<Access::Read>;
}

bool emu::decodeMatrixOp(Statement &s) {
  if (s.opcode == "mma")
    decodeMma(s);
  else if (s.opcode == "ldmatrix" || s.opcode == "stmatrix")
    decodeMatrixTransfer(s);
  else if (s.opcode == "movmatrix")
    decodeMoveMatrix(s);
  else if (s.opcode == "wmma")
    decodeWmma(s);
  else
    return false;
  return true;
}
