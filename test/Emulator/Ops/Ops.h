// The instruction set. Each family of instructions is one file, holding the
// decoders and the handlers that they choose.

#ifndef MOD_EMULATOR_OPS_OPS_H
#define MOD_EMULATOR_OPS_OPS_H

#include "Ptx/Statement.h"

namespace emu {

/// Fills in `statement.in`, or rejects the module.
void decode(Statement &statement);

// Each returns false if the opcode belongs to another family.
bool decodeFloatOp(Statement &s);
bool decodeIntegerOp(Statement &s);
bool decodeBitOp(Statement &s);
bool decodeMoveOp(Statement &s);
bool decodeConvertOp(Statement &s);
bool decodeMemoryOp(Statement &s);
bool decodeControlOp(Statement &s);
bool decodeMatrixOp(Statement &s);
bool decodeMbarrierOp(Statement &s);
bool decodeBulkCopyOp(Statement &s);
bool decodeWarpgroupOp(Statement &s);

} // namespace emu

#endif // MOD_EMULATOR_OPS_OPS_H
