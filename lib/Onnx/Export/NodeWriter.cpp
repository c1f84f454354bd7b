//===- NodeWriter.cpp - Appending ONNX nodes ------------------------------===//

#include "NodeWriter.h"

#include "mod/Support/Error.h"

using namespace mod;
using namespace mod::exporter;

void exporter::describeTensor(const HostTensor &tensor,
                              onnx::TensorProto &proto) {
  proto.set_data_type(int(tensor.getDType()));
  proto.mutable_dims()->Add(tensor.getShape().begin(), tensor.getShape().end());
}

Name NodeWriter::makeUnique(StringRef name) {
  Name unique = name.str();
  while (!reserve(unique))
    unique = toText(name, "_", ++suffixes[name]);
  return unique;
}

onnx::NodeProto &NodeWriter::addNode(StringRef op, ArrayRef<Name> inputs,
                                     ArrayRef<Attribute> attributes,
                                     int outputs) {
  onnx::NodeProto &node = *nodes.Add();
  node.set_op_type(op.str());
  node.set_name(makeUnique(label));
  for (const Name &input : inputs)
    node.add_input(input);
  for (const Attribute &attribute : attributes)
    *node.add_attribute() = attribute.proto;
  for (int i = 0; i < outputs; ++i)
    node.add_output(makeUnique(toText(node.name(), ":", i)));
  return node;
}

Name NodeWriter::constant(const HostTensor &tensor) {
  std::string outer = std::exchange(label, "constant");
  onnx::NodeProto &node = addNode("Constant", {}, {}, 1);
  label = outer;
  onnx::AttributeProto &value = *node.add_attribute();
  value.set_name("value");
  value.set_type(onnx::AttributeProto::TENSOR);
  describeTensor(tensor, *value.mutable_t());
  value.mutable_t()->set_raw_data(tensor.getBytes().str());
  return node.output(0);
}

Name NodeWriter::scalar(double value, DType dtype) {
  std::string bytes(getInfo(dtype).bytes, 0);
  if (getInfo(dtype).isFloat)
    storeFloat(dtype, bytes.data(), value);
  else
    storeInteger(dtype, bytes.data(), int64_t(value));
  return constant({dtype, {}, std::move(bytes)});
}

Name NodeWriter::list(ArrayRef<int64_t> values) {
  std::string bytes(reinterpret_cast<const char *>(values.data()),
                    values.size() * sizeof(int64_t));
  return constant({DType::I64, int64_t(values.size()), std::move(bytes)});
}

Name NodeWriter::iota(const Name &size) {
  return (*this)("Range", {scalar(0), (*this)("Squeeze", size), scalar(1)});
}

void NodeWriter::rename(const llvm::StringMap<Name> &names) {
  for (onnx::NodeProto &node : nodes)
    for (Name &name :
         llvm::concat<Name>(*node.mutable_input(), *node.mutable_output()))
      if (auto entry = names.find(name); entry != names.end())
        name = entry->second;
}
