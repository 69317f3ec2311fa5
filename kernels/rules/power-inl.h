// A power made of the operations of V. A library's would differ between a loop and its tail, and
// between back ends. Nothing is fused, so that this one is the same on all of them.

inline constexpr float kLargestBase = 1e38F;

// For a base in [0, kLargestBase] and an exponent in [0, 1e30]. It saturates near 2^127.
template <class V>
PARAMD_RULE_FN V Power(V base, float exponent) {
  constexpr double kLn2 = 0.693147180559945309;
  const V zero(0.0F);
  const V one(1.0F);

  // base = m * 2^e, with m near 1. Then ln(m) = 2 * (s + s^3 / 3 + ...), for s = (m - 1) / (m + 1).
  const V e = FloorLog2(base * V(1.41421356F));
  const V m = base * TwoToThe(zero - e);
  const V s = (m - one) / (m + one);
  V series(static_cast<float>(2 / kLn2 / 9));
  PARAMD_UNROLL
  for (int n = 7; n > 0; n -= 2) series = series * (s * s) + V(static_cast<float>(2 / kLn2 / n));

  // The result is 2^(coarse + fine). The exponent's first 12 bits have an exact product with e.
  const float spread = exponent * 4097;
  const float head = spread - (spread - exponent);
  const V coarse = V(head) * e;
  const V fine = V(exponent - head) * e + V(exponent) * s * series;

  // That is 2^whole * exp(x). Adding 1.5 * 2^23 rounds a float to a whole number.
  const V rounder(12582912.0F);
  const V whole = Max(V(-127.0F), Min(V(126.0F), coarse + fine)) + rounder - rounder;
  const V x = Saturate(coarse - whole + fine, 1) * V(static_cast<float>(kLn2));
  V taylor = one;
  PARAMD_UNROLL
  for (int n = 7; n > 0; --n) taylor = taylor * (x * V(static_cast<float>(1.0 / n))) + one;
  return IfPositive(base, taylor * TwoToThe(whole), exponent > 0 ? zero : one);
}
