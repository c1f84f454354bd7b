//===- WeightsFile.cpp - The weights of a compiled library ----------------===//

#include "Library.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Support/Matrix.h"
#include "llvm/Support/xxhash.h"

using namespace mod;

static constexpr int64_t alignment = 256;

static const HostTensor &getData(kernel::DataAttr data) {
  return nn::getData(data.getName(), data.getTensor());
}

static Matrix getMatrix(kernel::MatrixAttr given) {
  Matrix matrix{getData(given.getData()),
                {},
                given.getOffset(),
                given.getStrides()[0],
                given.getStrides()[1]};
  if (kernel::QuantizationAttr coding = given.getQuantization())
    matrix.quantization = {getData(coding.getScales()),
                           getData(coding.getZeros()), coding.getBits(),
                           coding.getBlockRows(), coding.getBlockColumns()};
  return matrix;
}

namespace {
struct Column {
  const Matrix *matrix;
  int64_t number;
};
} // namespace

/// The panel of `columns`.
static std::string packFloats(kernel::PackOp op, ArrayRef<Column> columns) {
  DType type = getDType(nn::getElement(op));
  kernel::FormatAttr format = op.getFormatAttr();
  int64_t depth = op.getDepth(), width = format.getColumns(),
          word = format.getInterleave();
  bool isSwizzled = format.getSwizzled();
  size_t bytes = getInfo(type).bytes;
  std::string panel(llvm::alignTo(depth, format.getRows()) * width * bytes, 0);
  for (int64_t k = 0; k < depth; ++k) {
    char *row = &panel[(k / word * word * width + k % word) * bytes];
    size_t swizzle = isSwizzled ? k % 8 * 16 : 0;
    for (auto [n, column] : llvm::enumerate(columns))
      storeFloat(type, row + (n * word * bytes ^ swizzle),
                 column.matrix->getFloat(k, column.number));
  }
  return panel;
}

static std::string packCodes(kernel::PackOp op, ArrayRef<Column> columns) {
  kernel::FormatAttr format = op.getFormatAttr();
  kernel::CodedPanel layout{format.getRows(), format.getColumns(),
                            format.getBits(), format.getCentered()};
  int64_t depth = op.getDepth(), perByte = 8 / layout.bits;
  std::string panel(llvm::divideCeil(depth, layout.rows) * layout.getBytes(),
                    0);
  for (int64_t begin = 0; begin < depth; begin += layout.rows) {
    char *group = &panel[begin / layout.rows * layout.getBytes()];
    for (auto [n, source] : llvm::enumerate(columns)) {
      Codes column =
          source.matrix->getCodes(begin, std::min(begin + layout.rows, depth),
                                  source.number, layout.bits);
      for (auto [k, code] : llvm::enumerate(column.codes)) {
        size_t step = k / 4;
        char &byte = group[(step / perByte * layout.width + n) * 4 + k % 4];
        byte = char(byte | code << step % perByte * 4);
      }
      storeFloat(DType::F32, group + layout.getScalesOffset() + 4 * n,
                 column.scale);
      require(!layout.isCentered || column.zero == 1 << (layout.bits - 1),
              "expected centered codes, got a zero of ", int(column.zero));
      if (!layout.isCentered)
        group[layout.getZerosOffset() + n] = char(column.zero);
    }
  }
  return panel;
}

/// Gives `write` one panel at a time.
static void pack(kernel::PackOp op, function_ref<void(StringRef)> write) {
  auto matrices = llvm::map_to_vector<1>(op.getMatrices(), getMatrix);
  std::vector<Column> columns;
  for (auto [matrix, given] : llvm::zip(matrices, op.getMatrices()))
    for (int64_t n = 0; n < given.getShape()[1]; ++n)
      columns.push_back({&matrix, n});
  if (op.getPaired())
    llvm::sort(columns, [](const Column &a, const Column &b) {
      return std::tie(a.number, a.matrix) < std::tie(b.number, b.matrix);
    });
  size_t each = op.getColumns(), width = op.getFormatAttr().getColumns();
  for (size_t begin = 0; begin < columns.size(); begin += each)
    for (size_t first = 0; first < each; first += width)
      write((op.getFormatAttr().getBits() ? packCodes : packFloats)(
          op, ArrayRef(columns).slice(begin + first,
                                      std::min(width, each - first))));
}

/// What tells each column of `op` from any other.
static auto identifyColumns(kernel::PackOp op) {
  std::vector<std::tuple<mlir::Attribute, mlir::Attribute, int64_t, int64_t>>
      columns;
  for (kernel::MatrixAttr matrix : op.getMatrices())
    for (int64_t n = 0; n < matrix.getShape()[1]; ++n)
      columns.emplace_back(matrix.getData(), matrix.getQuantization(),
                           matrix.getOffset() + n * matrix.getStrides()[1],
                           matrix.getStrides()[0]);
  return columns;
}

/// The panel of `whole` from which on it has those of `part`, among others.
static std::optional<size_t> findPanels(kernel::PackOp part,
                                        kernel::PackOp whole) {
  if (part.getPaired() || part.getStacked() || whole.getPaired() ||
      whole.getStacked() || part.getType() != whole.getType() ||
      part.getFormatAttr() != whole.getFormatAttr() ||
      part.getDepth() != whole.getDepth() || !part.getColumns() ||
      part.getColumns() >= whole.getColumns())
    return std::nullopt;
  auto own = identifyColumns(part), all = identifyColumns(whole);
  size_t first = std::ranges::search(all, own).begin() - all.begin();
  size_t end = first + own.size(), width = part.getFormatAttr().getColumns();
  if (end > all.size() || first % width || (end % width && end < all.size()))
    return std::nullopt;
  return first / width;
}

namespace {
class Writer {
public:
  Writer(mlir::ModuleOp module, llvm::raw_pwrite_stream &os);
  /// Writes what `op` declares, unless the file has it, and returns where its
  /// panel of that number begins.
  int64_t place(mlir::Operation *op, size_t panel = 0);

  runtime::WeightsHeader header;

private:
  llvm::raw_pwrite_stream &os;
  /// By the weights that they take columns of.
  llvm::DenseMap<mlir::Attribute, llvm::SetVector<kernel::PackOp>> packs;
  /// Entries declare a weight each for themselves, and share its one copy.
  llvm::DenseMap<std::pair<mlir::Attribute, mlir::Type>, SmallVector<int64_t>>
      written;
};
} // namespace

Writer::Writer(mlir::ModuleOp module, llvm::raw_pwrite_stream &os) : os(os) {
  os.write_zeros(header.size);
  for (mlir::func::FuncOp entry : nn::getEntries(module))
    for (kernel::PackOp op : entry.getOps<kernel::PackOp>())
      for (kernel::MatrixAttr matrix : op.getMatrices())
        packs[matrix.getData()].insert(op);
}

int64_t Writer::place(mlir::Operation *op, size_t panel) {
  // A prompt's last layer projects queries apart from keys and values, which a
  // step does not.
  auto matrices = llvm::dyn_cast<kernel::PackOp>(op);
  if (matrices)
    for (kernel::PackOp whole : packs[matrices.getMatrices()[0].getData()])
      if (std::optional<size_t> first = findPanels(matrices, whole))
        return place(whole, *first + panel);

  SmallVector<int64_t> &starts =
      written[{op->getAttrDictionary(), op->getResult(0).getType()}];
  auto write = [&](StringRef bytes) {
    uint64_t chained[] = {uint64_t(header.hash), llvm::xxh3_64bits(bytes)};
    header.hash = int64_t(llvm::xxh3_64bits(
        StringRef(reinterpret_cast<char *>(chained), sizeof chained)));
    header.checksum += runtime::WeightsHeader::sum(bytes, os.tell());
    os << bytes;
    starts.push_back(int64_t(os.tell()));
  };
  if (starts.empty()) {
    os.write_zeros(llvm::alignTo(os.tell(), alignment) - os.tell());
    starts.push_back(int64_t(os.tell()));
    if (matrices)
      pack(matrices, write);
    else
      write(getData(llvm::cast<kernel::WeightOp>(op).getData()).getBytes());
  }
  return starts[panel];
}

WeightsLayout mod::writeWeights(mlir::ModuleOp module,
                                llvm::raw_pwrite_stream &os) {
  WeightsLayout layout;
  Writer writer(module, os);
  // In the order of their use, so that a first run reads the file forwards.
  for (mlir::func::FuncOp entry : nn::getEntries(module))
    for (mlir::func::CallOp call : entry.getOps<mlir::func::CallOp>())
      for (mlir::Value operand : call.getOperands())
        if (llvm::isa_and_present<kernel::WeightOp, kernel::PackOp>(
                operand.getDefiningOp()))
          layout.offsets[operand] = writer.place(operand.getDefiningOp());
  layout.bytes = int64_t(os.tell());
  layout.hash = writer.header.hash;
  os.pwrite(reinterpret_cast<const char *>(&writer.header),
            sizeof writer.header, 0);
  return layout;
}
