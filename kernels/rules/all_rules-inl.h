// The register of update rules. rule_support.h says what a rule is and how this file is included.

#include "kernels/rules/bound_rule-inl.h"
#include "kernels/rules/shared_steps-inl.h"

#include "kernels/rules/power-inl.h"

#include "kernels/rules/adabound-inl.h"
#include "kernels/rules/adagrad-inl.h"
#include "kernels/rules/adam-inl.h"
#include "kernels/rules/adan-inl.h"
#include "kernels/rules/delayed_nesterov-inl.h"
#include "kernels/rules/ftrl-inl.h"
#include "kernels/rules/keras_sgd-inl.h"
#include "kernels/rules/lamb-inl.h"
#include "kernels/rules/lion-inl.h"
#include "kernels/rules/qhm-inl.h"
#include "kernels/rules/rmsprop-inl.h"
#include "kernels/rules/rowwise_adagrad-inl.h"
#include "kernels/rules/sgd-inl.h"

using AllRules = RuleList<AdaBound, Adagrad, Adam, AdamW, Adan, DelayedNesterov, Ftrl, KerasSgd,
                          Lamb, Lion, Qhm, RmsProp, RowwiseAdagrad, Sgd>;
