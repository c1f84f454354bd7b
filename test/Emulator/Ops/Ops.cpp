// Offers an instruction to each family in turn.

#include "Ops/Ops.h"

void emu::decode(Statement &statement) {
  // Floats go first, as they share opcodes such as `add` with integers.
  for (auto family :
       {decodeMoveOp, decodeConvertOp, decodeMemoryOp, decodeControlOp,
        decodeMatrixOp, decodeFloatOp, decodeIntegerOp, decodeBitOp})
    if (family(statement))
      return statement.finish();
  reject("unknown instruction '", statement.opcode, "'");
}
