// Values to and from the dispatcher's stack.
//
// torch's TORCH_BOX is not used: it leaks every string argument, and it throws on an unknown dtype
// before the op can name the argument.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <bit>
#include <optional>
#include <vector>

#include "core/tape.h"
#include "core/tensor.h"

namespace fusedops {

// `take` assumes ownership of a value on the stack; `make` returns one that owns a copy.
template <class T>
struct Box {
  static T take(StableIValue boxed) { return std::bit_cast<T>(boxed); }
  static StableIValue make(T value) { return std::bit_cast<StableIValue>(value); }
};

template <>
struct Box<bool> {
  static bool take(StableIValue boxed) { return boxed & 0xFF; }
  static StableIValue make(bool value) { return value; }
};

template <>
struct Box<DType> {
  static DType take(StableIValue boxed) { return dtype_from_torch(static_cast<int32_t>(boxed)); }
  static StableIValue make(DType dtype) { return dtype_to_torch(dtype); }
};

template <>
struct Box<Tensor> {
  static Tensor take(StableIValue boxed) { return Tensor(Box<AtenTensorHandle>::take(boxed)); }
  static StableIValue make(const Tensor& tensor) {
    return Box<AtenTensorHandle>::make(tensor.new_handle());
  }
};

template <>
struct Box<std::string> {
  static std::string take(StableIValue boxed) {
    const auto handle = Box<StringHandle>::take(boxed);
    size_t length = 0;
    const char* characters = nullptr;
    check_torch(torch_string_length(handle, &length));
    check_torch(torch_string_c_str(handle, &characters));
    std::string text(characters, length);
    check_torch(torch_delete_string(handle));
    return text;
  }
  static StableIValue make(const std::string& text) {
    StringHandle handle = nullptr;
    check_torch(torch_new_string_handle(text.data(), text.size(), &handle));
    return Box<StringHandle>::make(handle);
  }
};

template <class T>
struct Box<std::optional<T>> {
  static std::optional<T> take(StableIValue boxed) {
    if (boxed == 0) return std::nullopt;
    const std::unique_ptr<StableIValue> inner(Box<StableIValue*>::take(boxed));
    return Box<T>::take(*inner);
  }
  static StableIValue make(const std::optional<T>& value) {
    return value ? Box<StableIValue*>::make(new StableIValue(Box<T>::make(*value))) : 0;
  }
};

template <class T>
struct Box<std::vector<T>> {
  static std::vector<T> take(StableIValue boxed) {
    const auto list = Box<StableListHandle>::take(boxed);
    size_t size = 0;
    check_torch(torch_list_size(list, &size));
    std::vector<T> values;
    values.reserve(size);
    for (size_t index = 0; index < size; ++index) {
      StableIValue item = 0;
      check_torch(torch_list_get_item(list, index, &item));
      values.push_back(Box<T>::take(item));
    }
    check_torch(torch_delete_list(list));
    return values;
  }
  static StableIValue make(const std::vector<T>& values) {
    StableListHandle list = nullptr;
    check_torch(torch_new_list_reserve_size(values.size(), &list));
    for (const T& value : values) check_torch(torch_list_push_back(list, Box<T>::make(value)));
    return Box<StableListHandle>::make(list);
  }
};

// Returns the boxed result, if the op has one. The stable ABI drops the text of an error.
template <class... Arguments>
StableIValue call_op(const char* name, const char* overload, const Arguments&... arguments) {
  Tape::spoil_call();
  StableIValue stack[] = {Box<Arguments>::make(arguments)...};
  if (torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS) {
    fail("the call of ", name, " failed or was interrupted");
  }
  return stack[0];
}

// An op that Python defines in fusedops/_runtime.
StableIValue call_python(std::string_view name, const auto&... arguments) {
  return call_op(concat("_fusedops::", name).c_str(), "", arguments...);
}

}  // namespace fusedops
