//===- Flash.h - What attention's two directions share ----------*- C++ -*-===//
//
// A tile of queries of one head meets a tile of keys. Lanes are queries:
//
//   scores[key][query]  = keys[key][:] . queries[:][query]
//   result[i][query]   += values[:][i] . weights[:][query]
//
// So softmax never reduces across lanes, and keys and values are used as the
// rows that they are. Only the queries and the result are transposed.
// In bf16 a word holds two features in the first product, and two keys in the
// second.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_CPU_FLASH_H
#define MOD_LIB_CODEGEN_CPU_FLASH_H

#include "Math.h"
#include "MicroKernel.h"
#include "mod/Dialect/Kernel/ScoreCap.h"

namespace mod::codegen::cpu {

class Flash : public Kernel {
protected:
  /// The queries that fit a tile's vectors, and the keys that they may see.
  struct Queries {
    Val batch, head, first, count, keys;
  };
  /// The keys of a tile that is not hidden.
  struct Keys {
    Val first, count, state;
  };

  struct Rows {
    Memory start;
    int64_t stride;
  };

  template <typename Op>
  Flash(Op op, const Isa &isa, bool inBf16 = false)
      : micro(createForFloats(isa, inBf16)), keyWidth(op.getKeyWidth()),
        valueWidth(op.getValueWidth()), scale(op.getScale().convertToDouble()),
        cap(op), heads(op.getHeads()), groups(op.getGroups()), key(op.getKey()),
        value(op.getValue()), tile(op.getTile()), mask(op.getMask()),
        dropout(op.getDropout()) {}

  /// Sets the sizes, and allocates all but the head.
  void prepare(Function &f);
  /// A tile of `count` rows and `width` columns. A vector's worth of spare rows
  /// takes what short tiles overrun.
  Memory allocateTile(Function &f, int64_t count) const {
    return f.allocateFloats((count + f.isa.lanes) * width);
  }
  static void clear(Function &f, Memory memory, const Term &count);

  /// Allocates the copy of a head, and returns room for `spare` more like it.
  Memory allocateHead(Function &f, mlir::Value keys, int64_t spare = 0);
  void copyHead(Function &f, Val batch, Val group, Val keys);
  /// As `Function::copyRow`, for one head of a token. It asks for the next
  /// head's too, since rows that far apart are no stream to the processor.
  static void copyToken(Function &f, mlir::Region &region, Val batch, Val token,
                        Val head, Val next, int64_t count, Memory to);
  Rows getKeys(Val first) const {
    int64_t stride = keyStride / micro->perWord;
    return {headKeys + first * stride, stride};
  }
  Rows getValues(Val first) const {
    return {headValues + first * (valueStride / micro->perWord), valueStride};
  }
  /// In bf16, makes words of each two of `count` rows of `size` floats.
  void pairRows(Function &f, Memory from, int64_t count, int64_t size,
                Memory to);

  /// Copies `count` elements for each query to `rows`, and transposes them.
  void loadColumns(Function &f, const Queries &q, mlir::Region &region,
                   int64_t count, Memory rows, Memory columns);
  /// The reverse, into an epilogue.
  void storeColumns(Function &f, const Queries &q, mlir::Region &epilogue,
                    int64_t count, Memory rows, Memory columns);
  /// Runs an epilogue on `count` elements, after its `leading` arguments.
  static void storeRow(Function &f, mlir::Region &epilogue,
                       SmallVector<Lanes> leading, int64_t count, Memory row);

  /// Carries `state` through the tiles of keys that `q` may see, and appends
  /// how many keys those hold.
  Vals forKeys(Function &f, const Queries &q, Vals state,
               function_ref<Vals(const Keys &, Vals)> body);
  /// Covers `count` rows with full tiles and then short ones, which may
  /// overrun.
  static void forTiles(Function &f, Val count, int64_t vectors,
                       function_ref<void(Val, TileShape)> body);
  /// Visits each vector of a tile of scores, with its dropout's factors if any.
  void forScores(Function &f, const Queries &q, const Keys &keys,
                 function_ref<void(Val query, Val offset, Val factors)> body);
  /// Likewise with what the mask gives, if the tile needs that.
  void forMasked(Function &f, const Queries &q, const Keys &keys,
                 function_ref<void(Val offset, ArrayRef<Val> mask)> body);

  /// to[key][query] = factor * (rows[key][:depth] . columns[:depth][query])
  void multiply(Function &f, Rows rows, Val count, Memory columns,
                int64_t depth, double factor, Memory to);
  /// sums[i][query] = sums[i][query] * decay + rows[:][i] . weights[:][query]
  void addWeighted(Function &f, Rows rows, Val count, Memory weights,
                   int64_t size, Memory sums, ArrayRef<Val> decay = {});
  /// Scores are kept times log2(e). `slopes`, if given, gets those of the cap.
  void computeScores(Function &f, const Queries &q, const Keys &keys,
                     std::optional<Memory> slopes = {});

  std::unique_ptr<MicroKernel> micro;
  int64_t keyWidth, valueWidth;
  double scale;
  kernel::ScoreCap cap;
  /// The queries at a time, and the padded sizes of a key and a value.
  int64_t width = 0, keyStride = 0, valueStride = 0;
  int64_t heads, groups;
  Memory queries, scores;

private:
  mlir::Region &key, &value, &tile, &mask, &dropout;
  Memory headKeys, headValues;
  /// Rows on their way to becoming words.
  Memory floats;
};

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_FLASH_H
