// Changes which function one loaded library reaches when it calls a name. Others are not affected.
#pragma once

namespace jaxtorch {

// The place where a library keeps the address of a function that it exports and also calls.
class Import {
 public:
  Import(const char* library, const char* name);

  // Null if the library has no such place, or if someone else has redirected it already.
  void* original() const { return original_; }

  // Returns whether it did. `function` must stay loaded for good.
  bool Redirect(void* function) const;

 private:
  void* original_ = nullptr;
  void** slot_ = nullptr;
  bool is_read_only_ = false;
};

}  // namespace jaxtorch
