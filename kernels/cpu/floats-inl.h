// The vector type that rules compute with, and the loop that feeds it. cpu_backend.cc includes
// this once for each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
struct Floats {
  Floats() = default;
  HWY_INLINE explicit Floats(float value) : lanes(hn::Set(D(), value)) {}
  HWY_INLINE explicit Floats(hn::Vec<D> vector) : lanes(vector) {}

  static HWY_INLINE Floats Load(const float* from) { return Floats(hn::LoadU(D(), from)); }
  HWY_INLINE void Store(float* to) const { hn::StoreU(lanes, D(), to); }

  hn::Vec<D> lanes;
};

template <class D>
HWY_INLINE Floats<D> operator+(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Add(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> operator-(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Sub(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> operator*(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Mul(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> operator/(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Div(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> Fma(Floats<D> a, Floats<D> b, Floats<D> addend) {
  return Floats<D>(hn::MulAdd(a.lanes, b.lanes, addend.lanes));
}
template <class D>
HWY_INLINE Floats<D> Sqrt(Floats<D> a) {
  return Floats<D>(hn::Sqrt(a.lanes));
}
template <class D>
HWY_INLINE Floats<D> Min(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Min(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> Max(Floats<D> a, Floats<D> b) {
  return Floats<D>(hn::Max(a.lanes, b.lanes));
}
template <class D>
HWY_INLINE Floats<D> IfPositive(Floats<D> test, Floats<D> yes, Floats<D> no) {
  return Floats<D>(hn::IfThenElse(hn::Gt(test.lanes, hn::Zero(D())), yes.lanes, no.lanes));
}
template <class D>
HWY_INLINE Floats<D> FloorLog2(Floats<D> a) {
  const hn::RebindToSigned<D> ints;
  const auto field = hn::And(hn::ShiftRight<23>(hn::BitCast(ints, a.lanes)), hn::Set(ints, 255));
  return Floats<D>(hn::ConvertTo(D(), hn::Sub(field, hn::Set(ints, 127))));
}
template <class D>
HWY_INLINE Floats<D> TwoToThe(Floats<D> a) {
  const hn::RebindToSigned<D> ints;
  const auto field = hn::Add(hn::ConvertTo(ints, a.lanes), hn::Set(ints, 127));
  return Floats<D>(hn::BitCast(D(), hn::ShiftLeft<23>(field)));
}

// Calls body(d, offset) over [0, size): whole vectors, then narrower ones for the tail. Every
// width runs the same correctly rounded instructions, so the tail gets the same bits.
template <class Body>
HWY_INLINE void ForEachVector(size_t size, Body&& body) {
  const hn::ScalableTag<float> whole;
  const hn::CappedTag<float, 4> narrow;
  const hn::CappedTag<float, 1> single;
  size_t i = 0;
  for (; i + hn::Lanes(whole) <= size; i += hn::Lanes(whole)) body(whole, i);
  for (; i + hn::Lanes(narrow) <= size; i += hn::Lanes(narrow)) body(narrow, i);
  for (; i < size; ++i) body(single, i);
}

// In double, where the square of any float neither overflows nor vanishes.
HWY_INLINE double SumSquaresInDouble(const float* values, size_t size) {
  const hn::ScalableTag<double> d;
  const hn::Rebind<float, decltype(d)> narrow;
  const size_t lanes = hn::Lanes(d);
  // Two sums, so that one addition need not wait for the last.
  auto even = hn::Zero(d);
  auto odd = hn::Zero(d);
  size_t i = 0;
  for (; i + 2 * lanes <= size; i += 2 * lanes) {
    const auto a = hn::PromoteTo(d, hn::LoadU(narrow, values + i));
    const auto b = hn::PromoteTo(d, hn::LoadU(narrow, values + i + lanes));
    even = hn::MulAdd(a, a, even);
    odd = hn::MulAdd(b, b, odd);
  }
  double sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(even, odd)));
  for (; i < size; ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}
