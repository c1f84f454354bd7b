//===- WeightsFile.cpp - The weights of a compiled library ----------------===//

#include "Library.h"
#include "mod/Dialect/NN/Model.h"
#include "llvm/Support/xxhash.h"

using namespace mod;

static constexpr int64_t alignment = 256;

/// The data of `name`, whose type has been checked before fusion.
static const HostTensor &getData(mlir::Operation *op, StringRef name) {
  return nn::getWeights(op->getContext()).find(name)->second;
}

/// Gives `write` one panel at a time.
static void pack(kernel::PackOp op, function_ref<void(StringRef)> write) {
  const HostTensor &data = getData(op, op.getName());
  DType from = data.getDType(), to = getDType(nn::getElement(op));
  int64_t depth = op.getShape()[0], columns = op.getShape()[1],
          width = op.getPanel()[1];
  int64_t offset = op.getOffset(), rowStride = op.getStrides()[0],
          columnStride = op.getStrides()[1];
  size_t bytes = getInfo(to).bytes;
  std::string panel;
  for (int64_t first = 0; first < columns; first += width) {
    panel.assign(llvm::alignTo(depth, op.getPanel()[0]) * width * bytes, 0);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t n = 0, count = std::min(width, columns - first); n < count;
           ++n) {
        const char *source = data.getElement(offset + k * rowStride +
                                             (first + n) * columnStride);
        char *target = &panel[(k * width + n) * bytes];
        if (from == DType::F32 && to == DType::F32)
          std::memcpy(target, source, sizeof(float));
        else
          storeFloat(to, target, loadFloat(from, source));
      }
    }
    write(panel);
  }
}

WeightsLayout mod::writeWeights(ArrayRef<mlir::func::FuncOp> entries,
                                llvm::raw_pwrite_stream &os) {
  WeightsLayout layout;
  runtime::WeightsHeader header;
  os.write_zeros(header.size);
  auto write = [&](StringRef bytes) {
    uint64_t chained[] = {uint64_t(header.hash), llvm::xxh3_64bits(bytes)};
    header.hash = int64_t(llvm::xxh3_64bits(
        StringRef(reinterpret_cast<char *>(chained), sizeof chained)));
    os << bytes;
  };
  // Entries declare a weight each for themselves, and share its one copy.
  llvm::DenseMap<std::pair<mlir::Attribute, mlir::Type>, int64_t> written;
  auto place = [&](mlir::Operation *op) {
    mlir::Value buffer = op->getResult(0);
    auto [offset, isNew] =
        written.try_emplace({op->getAttrDictionary(), buffer.getType()},
                            llvm::alignTo(os.tell(), alignment));
    layout.offsets[buffer] = offset->second;
    if (!isNew)
      return;
    os.write_zeros(offset->second - os.tell());
    if (auto weight = llvm::dyn_cast<kernel::WeightOp>(op))
      write(getData(op, weight.getName()).getBytes());
    else
      pack(llvm::cast<kernel::PackOp>(op), write);
  };
  // In the order of their use, so that a first run reads the file forwards.
  for (mlir::func::FuncOp entry : entries)
    for (mlir::func::CallOp call : entry.getOps<mlir::func::CallOp>())
      for (mlir::Value operand : call.getOperands())
        if (llvm::isa_and_present<kernel::WeightOp, kernel::PackOp>(
                operand.getDefiningOp()))
          place(operand.getDefiningOp());
  layout.bytes = int64_t(os.tell());
  layout.hash = header.hash;
  os.pwrite(reinterpret_cast<const char *>(&header), sizeof header, 0);
  return layout;
}
