//===- LinearOps.cpp - Matrix products ------------------------------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

static Value scale(Node &n, Value x, double factor) {
  return factor == 1 ? x : n.mul(x, factor);
}

/// alpha * A . B, with either operand transposed.
static Value importScaledProduct(Node &n) {
  Value a = n.getInt("transA", 0) ? n.swapAxes(n.input(0), -1, -2) : n.input(0);
  Value b = n.getInt("transB", 0) ? n.swapAxes(n.input(1), -1, -2) : n.input(1);
  return scale(n, n.multiply(a, b), n.getFloat("alpha", 1));
}

static Value importGemm(Node &n) {
  double beta = n.getFloat("beta", 1);
  Value bias =
      n.optional(2) && beta != 0 ? scale(n, n.input(2), beta) : Value();
  return n.addOptional(importScaledProduct(n), bias);
}

namespace {
/// A tensor with one letter per axis.
struct Labelled {
  Value tensor;
  std::string labels;

  bool has(char label) const { return StringRef(labels).contains(label); }
  Shape getSizes(StringRef some) const {
    return llvm::map_to_vector(some, [&](char label) {
      return getDim(tensor, int64_t(labels.find(label)));
    });
  }
  Value arrange(Node &n, StringRef order) const {
    return n.transpose(tensor, llvm::map_to_vector(order, [&](char label) {
                         return int64_t(labels.find(label));
                       }));
  }
  /// Sums over the axes that are not among `needed`.
  void sumAllBut(Node &n, StringRef needed) {
    for (int64_t axis = getRank(tensor); axis-- > 0;) {
      if (needed.contains(labels[axis]))
        continue;
      tensor = n.squeeze(n.reduce(Reduction::Sum, tensor, axis), axis);
      labels.erase(axis, 1);
    }
  }
};
} // namespace

/// Multiplies two operands, and sums over the labels that are not `needed`.
static Labelled contract(Node &n, Labelled a, Labelled b,
                         const std::string &needed) {
  a.sumAllBut(n, needed + b.labels);
  b.sumAllBut(n, needed + a.labels);
  std::string batch, rows, columns, depth;
  for (char label : a.labels)
    (!b.has(label)                       ? rows
     : StringRef(needed).contains(label) ? batch
                                         : depth) += label;
  llvm::copy_if(b.labels, std::back_inserter(columns),
                [&](char l) { return !a.has(l); });

  auto toMatrices = [&](const Labelled &x, const std::string &first,
                        const std::string &second) {
    return n.reshapeAxes(
        x.arrange(n, batch + first + second), int64_t(batch.size()),
        getRank(x.tensor),
        {product(x.getSizes(first)), product(x.getSizes(second))});
  };
  Value lhs = toMatrices(a, rows, depth);
  Value result = n.multiply(lhs, toMatrices(b, depth, columns));
  Shape sizes = a.getSizes(rows);
  sizes.append(b.getSizes(columns));
  return {n.reshapeAxes(result, getRank(result) - 2, getRank(result), sizes),
          batch + rows + columns};
}

static Value importEinsum(Node &n) {
  std::string equation = n.get<std::string>("equation");
  llvm::erase(equation, ' ');
  auto [left, right] = StringRef(equation).split("->");
  // An ellipsis becomes the last few of these labels.
  constexpr StringRef digits = "0123456789";
  size_t widest = 0;
  auto expand = [&](StringRef term, size_t count) {
    auto [before, after] = term.split("...");
    return toText(before, term.contains("...") ? digits.take_back(count) : "",
                  after);
  };
  auto isDistinct = [](StringRef labels) {
    return llvm::all_of(labels, [&](char l) { return labels.count(l) == 1; });
  };

  SmallVector<Labelled> operands;
  std::string all;
  for (StringRef term : llvm::split(left, ',')) {
    Value x = n.input(operands.size());
    size_t hidden =
        getRank(x) + 3 - std::min<size_t>(term.size(), getRank(x) + 3);
    widest = term.contains("...") ? std::max(widest, hidden) : widest;
    operands.push_back({x, expand(term, hidden)});
    const std::string &labels = operands.back().labels;
    require(int64_t(labels.size()) == getRank(x) && isDistinct(labels),
            "expected one distinct label per axis in '", term, "'");
    all += labels;
  }
  std::string output = expand(right, widest);
  if (!StringRef(equation).contains("->")) {
    llvm::copy_if(all, std::back_inserter(output), [&](char l) {
      return llvm::isAlpha(l) && llvm::count(all, l) == 1;
    });
    llvm::sort(output);
    output.insert(0, digits.take_back(widest));
  }
  require(isDistinct(output) &&
              output.find_first_not_of(all) == std::string::npos &&
              operands.size() == n.inputs.size(),
          "the equation '", equation, "' is not valid");

  Labelled result = operands[0];
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = output;
    for (const Labelled &later : llvm::drop_begin(operands, i + 1))
      needed += later.labels;
    result = contract(n, result, operands[i], needed);
  }
  result.sumAllBut(n, output);
  return result.arrange(n, output);
}

void importer::registerLinearOps(Registry &ops) {
  ops["MatMul"] = [](Node &n) { return n.multiply(n.input(0), n.input(1)); };
  ops["Gemm"] = importGemm;
  ops["Einsum"] = importEinsum;
  ops["com.microsoft.FusedMatMul"] = [](Node &n) {
    n.expect("transBatchA", 0);
    n.expect("transBatchB", 0);
    return importScaledProduct(n);
  };
}
