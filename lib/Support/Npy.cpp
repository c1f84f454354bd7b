//===- Npy.cpp - NumPy's .npy format --------------------------------------===//
//
// A magic string, a version, the length of a Python dictionary, that
// dictionary, then the data.
//
//===----------------------------------------------------------------------===//

#include "mod/Support/Error.h"
#include "mod/Support/Files.h"
#include "mod/Support/HostTensor.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/Regex.h"

using namespace mod;
using llvm::SmallVector;
using llvm::StringRef;

static constexpr llvm::StringLiteral magic = "\x93NUMPY";

/// What the group in `pattern` matches, in the value of `key`.
static StringRef getField(StringRef header, StringRef key, StringRef pattern) {
  SmallVector<StringRef> groups;
  require(llvm::Regex(toText("['\"]", key, "['\"] *: *", pattern))
              .match(header, &groups),
          "its header has no valid '", key, "'");
  return groups[1];
}

/// Copies `tensor` into row-major order and little-endian elements.
static HostTensor normalize(const HostTensor &tensor, bool columnMajor,
                            bool bigEndian) {
  llvm::ArrayRef<int64_t> shape = tensor.getShape();
  unsigned width = getInfo(tensor.getDType()).bytes;
  std::string data;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    int64_t source = i;
    if (columnMajor) {
      source = 0;
      for (int64_t rest = i; int64_t dim : llvm::reverse(shape)) {
        source = source * dim + rest % dim;
        rest /= dim;
      }
    }
    data.append(tensor.getElement(source), width);
    if (bigEndian)
      std::reverse(data.end() - width, data.end());
  }
  return {tensor.getDType(), shape, std::move(data)};
}

static HostTensor parse(const std::shared_ptr<llvm::MemoryBuffer> &file) {
  StringRef bytes = file->getBuffer();
  require(bytes.consume_front(magic) && bytes.size() >= 6,
          "not a NumPy .npy file");
  bool wide = bytes[0] > 1;
  size_t length = wide ? llvm::support::endian::read32le(bytes.data() + 2)
                       : llvm::support::endian::read16le(bytes.data() + 2);
  bytes = bytes.drop_front(wide ? 6 : 4);
  StringRef header = bytes.take_front(length);

  StringRef descr = getField(header, "descr", "['\"]([^'\"]+)['\"]");
  const auto *info = llvm::find_if(getAllDTypes(), [&](const DTypeInfo &info) {
    return info.numpyName.drop_front() == descr.drop_front();
  });
  require(info != getAllDTypes().end(), "element type ", descr,
          " is not supported");
  SmallVector<int64_t> shape;
  for (StringRef dim :
       llvm::split(getField(header, "shape", "\\(([^)]*)\\)"), ','))
    require(dim.trim().empty() ||
                llvm::to_integer(dim.trim(), shape.emplace_back()),
            "its header has no valid 'shape'");

  HostTensor tensor(info->dtype, shape, bytes.substr(length), file);
  bool columnMajor =
      getField(header, "fortran_order", "(True|False)") == "True";
  bool bigEndian = descr[0] == '>';
  return columnMajor || bigEndian ? normalize(tensor, columnMajor, bigEndian)
                                  : tensor;
}

HostTensor mod::readNpy(StringRef path) {
  std::shared_ptr<llvm::MemoryBuffer> file = readFile(path);
  try {
    return parse(file);
  } catch (const Error &error) {
    fail(path, ": ", error.what());
  }
}

void mod::writeNpy(const HostTensor &tensor, llvm::raw_ostream &os) {
  std::string header =
      toText("{'descr': '", getInfo(tensor.getDType()).numpyName,
             "', 'fortran_order': False, 'shape': (");
  for (int64_t dim : tensor.getShape())
    header += toText(dim, ", ");
  header += ")}";
  size_t prefix = magic.size() + 4;
  header.resize(llvm::alignTo(prefix + header.size() + 1, 64) - prefix, ' ');
  header.back() = '\n';
  os << magic << '\1' << '\0';
  llvm::support::endian::write<uint16_t>(os, header.size(),
                                         llvm::endianness::little);
  os << header << tensor.getBytes();
}
