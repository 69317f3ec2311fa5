#include "tests/fuzz/mutate.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "google/protobuf/wire_format.h"

namespace paramd::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::internal::WireFormat;

constexpr char kDigits[] = "0123456789";

class Mutator {
 public:
  Mutator(uint64_t seed, const std::function<void(std::string&)>& mutate_bytes)
      : random_(seed), mutate_bytes_(mutate_bytes) {}

  size_t Below(size_t count) { return random_() % count; }

  // Walks down from `message`, mostly through fields that are set, and changes one.
  void Change(Message& message) {
    const auto& reflection = *message.GetReflection();
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    std::vector<const Field*> choices;
    reflection.ListFields(message, &choices);
    // Large fields get more turns, or the depths would seldom be reached.
    for (const Field* field : std::vector(choices)) {
      choices.insert(choices.end(),
                     static_cast<size_t>(std::sqrt(WireFormat::FieldByteSize(field, message))),
                     field);
    }
    const Field* field = choices.empty() || Below(12) == 0
                             ? type.field(static_cast<int>(Below(type.field_count())))
                             : choices[Below(choices.size())];
    if (Below(40) == 0) return reflection.ClearField(&message, field);
    if (!field->is_repeated()) return ChangeValue(message, field, kSingular);

    const int size = reflection.FieldSize(message, field);
    if (size == 0 || Below(12) == 0) return ChangeValue(message, field, kAppended);
    const int index = static_cast<int>(Below(size));
    if (Below(10) != 0) return ChangeValue(message, field, index);
    reflection.SwapElements(&message, field, index, size - 1);
    if (Below(2) == 0) reflection.RemoveLast(&message, field);
  }

 private:
  static constexpr int kSingular = -1;
  static constexpr int kAppended = -2;

  void ChangeValue(Message& message, const Field* field, int index) {
    const auto& of = *message.GetReflection();
    // NOLINTBEGIN(bugprone-macro-parentheses): the arguments are pasted into names.
#define PARAMD_CHANGE(Type, Next)                                             \
  if (index == kSingular)                                                     \
    return of.Set##Type(&message, field, Next(of.Get##Type(message, field))); \
  if (index == kAppended) return of.Add##Type(&message, field, Next({}));     \
  return of.SetRepeated##Type(&message, field, index,                         \
                              Next(of.GetRepeated##Type(message, field, index)))
    // NOLINTEND(bugprone-macro-parentheses)
    const auto text = [&](std::string old = "") {
      return NextText(std::move(old), field->type() == Field::TYPE_STRING);
    };
    switch (field->cpp_type()) {
      case Field::CPPTYPE_INT32:
        PARAMD_CHANGE(Int32, NextInteger);
      case Field::CPPTYPE_INT64:
        PARAMD_CHANGE(Int64, NextInteger);
      case Field::CPPTYPE_UINT32:
        PARAMD_CHANGE(UInt32, NextInteger);
      case Field::CPPTYPE_UINT64:
        PARAMD_CHANGE(UInt64, NextInteger);
      case Field::CPPTYPE_ENUM:
        PARAMD_CHANGE(EnumValue, NextInteger);
      case Field::CPPTYPE_BOOL:
        PARAMD_CHANGE(Bool, std::logical_not<bool>());
      case Field::CPPTYPE_FLOAT:
        PARAMD_CHANGE(Float, NextReal);
      case Field::CPPTYPE_DOUBLE:
        PARAMD_CHANGE(Double, NextReal);
      case Field::CPPTYPE_STRING:
        PARAMD_CHANGE(String, text);
      case Field::CPPTYPE_MESSAGE:
        return Change(Child(message, field, index));
    }
#undef PARAMD_CHANGE
  }

  Message& Child(Message& message, const Field* field, int index) {
    const auto& of = *message.GetReflection();
    if (index == kSingular) return *of.MutableMessage(&message, field);
    if (index != kAppended) return *of.MutableRepeatedMessage(&message, field, index);
    const int size = of.FieldSize(message, field);
    Message& added = *of.AddMessage(&message, field);
    if (size > 0)
      added.CopyFrom(of.GetRepeatedMessage(message, field, static_cast<int>(Below(size))));
    return added;
  }

  // Near the old value, near 0, or near a power of two, where limits lie.
  int64_t NextInteger(uint64_t old) {
    constexpr int kPowers[] = {10, 16, 18, 31, 32, 40, 44, 53, 62, 63, 63};
    const uint64_t power = uint64_t{1} << kPowers[Below(std::size(kPowers))];
    const uint64_t centres[] = {old, old, 0, 3, power, power, -power};
    return static_cast<int64_t>(centres[Below(std::size(centres))] + Below(3) - 1);
  }

  double NextReal(double old) {
    using Limits = std::numeric_limits<double>;
    const double values[] = {
        0, -old, old / 2, old + 1, 1e-40, Limits::max(), Limits::infinity(), Limits::quiet_NaN()};
    return Below(3) == 0 ? static_cast<double>(NextInteger(0)) : values[Below(std::size(values))];
  }

  std::string NextText(std::string text, bool is_utf8) {
    const size_t at = Below(text.size() + 1);
    const size_t number = text.find_first_of(kDigits, at);
    const size_t way = Below(6);
    if (way < 2 && number != std::string::npos) {
      text.replace(number, text.find_first_not_of(kDigits, number) - number,
                   std::to_string(NextInteger(text[number] - '0')));
    } else if (way < 5 && mutate_bytes_) {
      mutate_bytes_(text);
    } else if (Below(2) == 0) {
      text.replace(at, Below(3), Below(3), static_cast<char>(random_()));
    } else {
      text.replace(at, Below(24), text.substr(Below(text.size() + 1), Below(24)));
    }
    if (is_utf8) std::erase_if(text, [](unsigned char byte) { return byte > 127; });
    return text;
  }

  std::mt19937_64 random_;
  const std::function<void(std::string&)>& mutate_bytes_;
};

}  // namespace

std::string Mutate(const Message& type, std::string_view input, uint64_t seed,
                   const std::function<void(std::string&)>& mutate_bytes) {
  const std::unique_ptr<Message> message(type.New());
  if (!message->ParseFromArray(input.data(), static_cast<int>(input.size()))) message->Clear();
  Mutator mutator(seed, mutate_bytes);
  do {
    mutator.Change(*message);
  } while (mutator.Below(3) == 0);
  return message->SerializeAsString();
}

}  // namespace paramd::fuzz
