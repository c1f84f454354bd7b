//===- AttentionMainloop.h - Shared with its gradient -----------*- C++ -*-===//
//
// A block owns some positions of one side, the queries or the keys, and each
// warp 16 of them. It walks the spans of the other side that the tile map does
// not hide. A warp's scores have a row per own position, and a column per
// position of the span.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_NVPTX_ATTENTIONMAINLOOP_H
#define MOD_LIB_CODEGEN_NVPTX_ATTENTIONMAINLOOP_H

#include "Tile.h"
#include "mod/Dialect/Kernel/ScoreCap.h"

namespace mod::codegen::gpu {

inline constexpr int64_t widestHead = 256;
/// A head's width in shared memory. Throws if it is too wide.
int64_t padHead(int64_t width);

/// Some positions of the other side, and what the tile map says of them.
struct Span {
  Val first, state;
};

/// A left operand for the block's own positions.
struct OwnTile {
  /// Keeps it in registers from here on.
  void hold();
  Fragment get(int64_t depth) const;

  SharedTile tile;
  SmallVector<Fragment> held = {};
};

class AttentionMainloop {
public:
  template <typename Op>
  AttentionMainloop(Block &b, Op op, bool ownsKeys)
      : b(b), e(b.e), ownsKeys(ownsKeys),
        scale(op.getScale().convertToDouble()), cap(op), limit(op.getLimit()),
        tile(op.getTile()), mask(op.getMask()), dropout(op.getDropout()) {}

protected:
  /// Sets `batch` and `firstOwn` for one of the `count` positions' pieces of
  /// `size`, and reads the limits.
  void locate(Val piece, Val count, int64_t size);
  /// The first span that is not hidden. It begins past the end if there is
  /// none.
  Span findSpan(Val from);
  Val exists(Span span) const { return span.first < otherCount; }

  /// Starts a group of copies. Rows past the limit repeat the last, which is
  /// sure to have been written.
  void startOwn(const OwnTile &own, mlir::Region &region, int64_t width,
                Val head);
  void startSpan(const SharedTile &to, mlir::Region &region, int64_t width,
                 Span span, Val head);
  void awaitAll();

  /// The dot products of this warp's rows with those of `span`.
  Tile multiply(const OwnTile &own, const SharedTile &span);
  /// Adds `weights` times `span` to `sums`.
  void accumulate(Tile &sums, const Tile &weights, const SharedTile &span);

  /// Caps the scores. Returns a positive factor that they still lack.
  double applyCap(Tile &scores);
  void applyMask(Tile &scores, double lacking, Span span, Val head);
  /// Clears the gradients of the scores that the mask has replaced.
  void clearReplaced(Tile &gradients, Span span, Val head);
  /// Visits each element with its dropout factor, which is null without any.
  void forEachFactor(Tile &scores, Span span, Val head,
                     function_ref<void(Offset, Val &, Val)> body);

  /// The position of one of this lane's two rows. It may lie past the limit.
  Val getOwn(int64_t row) const;
  /// The arguments of a region for that position, or else for the last.
  Site getOwnSite(int64_t row, Val head) const;
  /// Runs `epilogue` on the block's results, which take the operands' place.
  void finish(const Tile &sums, mlir::Region &epilogue, int64_t width,
              Val head);

  Block &b;
  Emitter &e;
  const bool ownsKeys;
  const double scale;
  const kernel::ScoreCap cap;
  int64_t spanSize = kernel::attentionTile;
  Val batch, firstOwn, ownCount, otherCount;

private:
  void startCopy(const SharedTile &to, mlir::Region &region, int64_t width,
                 Val first, Val end, Val head);
  /// The batch, head, query and key of an element of the scores.
  Site getPair(Offset offset, Span span, Val head) const;

  mlir::Region &limit, &tile, &mask, &dropout;
};

} // namespace mod::codegen::gpu

#endif // MOD_LIB_CODEGEN_NVPTX_ATTENTIONMAINLOOP_H
