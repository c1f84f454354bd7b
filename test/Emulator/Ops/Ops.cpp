// Offers an instruction to each family in turn.

#include "Ops/Ops.h"

void emu::decode(Statement &statement) {
  // Floats go before integers, with which they share opcodes such as `add`.
  // Likewise the other users of `cp` go before the plain `cp.async`.
  for (auto family :
       {decodeMoveOp, decodeConvertOp, decodeMbarrierOp, decodeBulkCopyOp,
        decodeMemoryOp, decodeControlOp, decodeMatrixOp, decodeWarpgroupOp,
        decodeFloatOp, decodeIntegerOp, decodeBitOp})
    if (family(statement))
      return statement.finish();
  reject("unknown instruction '", statement.opcode, "'");
}
