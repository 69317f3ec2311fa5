"""The checks of scripts/lint that are our own, on planted faults."""

import subprocess
import sys

import pytest
from support.common import ROOT


@pytest.fixture
def lint(tmp_path):
    """Runs a script on some source. Returns its complaints, if it fails."""

    def run(script, argument, source):
        file = tmp_path / "server/planted.cc"
        file.parent.mkdir(exist_ok=True)
        file.write_text(source + "\n")
        command = [sys.executable, ROOT / "scripts" / script, argument, file]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr if done.returncode != 0 else ""

    return run


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("co_await Save(Options{.name = name});", "braces"),
        ("co_await Save(job, {});", "braces"),
        ("co_await Waiter{name};", "braces"),
        ("co_await node_->disk().Run<std::vector<int>>(\n    1'000, {a}, 2'000);", "braces"),
        ("co_await Run([name] { Use(name); });", "lambda"),
        ("co_await Run([=] { Use(name); });", "lambda"),
        ("co_await Run([&, name] { Use(name); });", "lambda"),
        ("co_await Run([*this] { Use(); });", "lambda"),
        ("co_await Run([&copy = name] { Use(copy); });", "lambda"),
        ("co_await [name]() -> Task<> { co_return; }();", "lambda"),
        ("co_await Run([&] { Use(); }, Options{});", "braces"),
        ("co_await Save(is_new ? a : b);", "?:"),
        ("co_await (is_new ? Create() : Open());", "?:"),
        ("co_await Run([&]() -> Task<> { co_await Save({1}); });", "braces"),
    ],
)
def test_what_gcc_12_destroys_twice_is_refused(lint, statement, complaint):
    [line] = lint("check_cpp.py", "awaits", "\n" + statement).splitlines()
    assert f"planted.cc:{2 + statement.count(chr(10))}: " in line
    assert complaint in line


def test_what_gcc_12_gets_right_is_accepted(lint):
    source = """
        co_await Run([&] { return is_new ? Options{a} : Make([b] {}); });
        co_await Run([this, &name](Options options = {}) -> absl::Status { return {}; }, [] {});
        co_await Save(names[i], Rows()[0], int64_t{1}, "{?}", '?' /* {a} */);  // co_await F({})
        { int named = 0; if (co_await Ready()) { Use({1}); } }
        { int named = 0; if ((co_await Save()).ok()) { Use({1}); } }
        const int count = co_await Ready() ? 1 : 2;
        const int sum = is_new ? co_await Count() : Sum({1, 2});
        Use(co_await Count() < limit, Options{});
        auto operator co_await() { return Awaiter{handle}; }
    """
    assert lint("check_cpp.py", "awaits", source) == ""


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        ("if (!co_await Ready()) Use();", True),
        ("do { Use(); } while (co_await Ready());", True),
        ("if (is_new) { int other = 0; } switch (co_await Kind()) {} co_return other;", True),
        ("int outer = 0; Spawn([&]() -> Task<> { while (co_await Ready()) {} });", True),
        ("if (is_new) co_await Ready();", False),
        ("if (co_await Ready()) Use(); const std::vector<int> later(2);", False),
        ("if (is_new) { auto [a, b] = Pair(); while (true) { if (co_await Ready()) {} } }", False),
        ("for (int i = 0; i < 2; ++i) { if (co_await Ready()) Use(); }", False),
        ("if (const bool is_ready = co_await Ready(); is_ready) Use();", False),
    ],
)
def test_a_condition_may_await_only_where_a_variable_is_in_scope(lint, body, is_refused):
    output = lint("check_cpp.py", "awaits", f"int global = 0;\nTask<> Run(int a) {{ {body} }}")
    assert ("in a condition" in output) == is_refused


def test_a_mutex_must_guard_something_or_say_why_not(lint):
    source = """
        class Guarded {
          mutable absl::Mutex mu_ ABSL_ACQUIRED_BEFORE(idle_mu_);
          absl::Mutex idle_mu_;
          int count_ ABSL_GUARDED_BY(mu_);
          // Guards no field: it covers a block of the caller's memory,
          // which has no name.
          absl::Mutex block_mu_;
          std::vector<absl::Mutex*> held_;
          void Use() { std::mutex local; std::lock_guard<std::mutex> lock{local}; }
        };
        template <class Value> struct Bare {
          std::mutex mu_;
          std::array<absl::Mutex, 8> stripes_;
          // int count_ ABSL_GUARDED_BY(mu_);
        };
        absl::Mutex global_mu(absl::kConstInit);
    """
    lines = lint("check_cpp.py", "mutexes", source).splitlines()
    assert [line.split()[1] for line in lines] == ["idle_mu_", "mu_", "stripes_", "global_mu"]


def test_clang_tidy_checks_abseils_annotations(lint):
    source = """
        #include "absl/synchronization/mutex.h"
        struct Counter {
          void Right() { const absl::MutexLock lock(&mu); Add(); }
          void Unlocked() { ++count; }
          void CallsUnlocked() { Add(); }
          void OutOfOrder() { const absl::MutexLock inner(&mu), outer(&first); }
          void Add() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) { ++count; }
          absl::Mutex first ABSL_ACQUIRED_BEFORE(mu);
          absl::Mutex mu;
          int count ABSL_GUARDED_BY(mu) = 0;
        };
    """
    output = lint("tidy.py", ROOT / "build", source)
    errors = [line for line in output.splitlines() if "error:" in line]
    assert [line.split(":")[1] for line in errors] == ["5", "6", "7"]
    assert all("thread-safety" in line for line in errors)
