"""The front ends and back ends that the contract is run on."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
from packaging.version import Version

from tests.contract.toy import Setup
from tests.harness.devices import ON_CUDA


def older(package, release):
    return Version(version(package)) < Version(release)


# One or two for each adapter and each kind of back end. These get the whole contract.
MAIN = [
    Setup("plain", "single", clip=False),
    Setup("plain", "ddp"),
    Setup("plain", "fsdp2"),
    Setup("plain", "fsdp1"),
    Setup("unchanged", "ddp"),
    Setup("fabric", "ddp"),
    Setup("accelerate", "ddp"),
    Setup("accelerate", "zero2"),
    Setup("trainer", "ddp"),
    Setup("trainer", "zero3"),
    Setup("lightning", "ddp"),
    Setup("lightning", "zero2"),
    Setup("manual", "ddp", clip=False),
    Setup("engine", "zero1"),
]

FP16 = [
    Setup("plain", "ddp", "fp16"),
    Setup("plain", "single", "fp16", clip=False),
    Setup("unchanged", "ddp", "fp16"),
    Setup("fabric", "ddp", "fp16"),
    Setup("accelerate", "ddp", "fp16"),
    Setup("trainer", "ddp", "fp16"),
    Setup("lightning", "ddp", "fp16"),
    *(Setup("engine", f"zero{stage}", "fp16") for stage in range(4)),
    Setup("engine", "zero2", "fp16", offload=True),
]

# These must be bit-identical when healthy, and skip each kind of fault without a trace.
ALL = list(
    dict.fromkeys(
        [
            *MAIN,
            *FP16,
            Setup("plain", "ddp", "bf16", clip=False),
            Setup("plain", "fsdp2", clip=False),
            *(Setup("unchanged", back) for back in ("single", "fsdp1", "fsdp2")),
            Setup("fabric", "single", "bf16"),
            Setup("fabric", "fsdp2", clip=False),
            Setup("accelerate", "single", "bf16"),
            Setup("accelerate", "fsdp1"),
            Setup("accelerate", "fsdp2"),
            Setup("accelerate", "zero0"),
            Setup("accelerate", "zero3"),
            Setup("trainer", "single", clip=False),
            Setup("trainer", "ddp", "bf16"),
            Setup("trainer", "fsdp1"),
            Setup("trainer", "fsdp2"),
            Setup("trainer", "zero0"),
            Setup("trainer", "zero2"),
            Setup("lightning", "single", "bf16"),
            Setup("lightning", "fsdp1", clip=False),
            Setup("lightning", "fsdp2", clip=False),
            Setup("lightning", "zero3"),
            *(Setup("manual", back, clip=False) for back in ("single", "fsdp2")),
            Setup("manual", "ddp", "fp16", clip=False),
            Setup("pytorch_lightning", "ddp"),
            Setup("engine", "zero1+fp32grads", "bf16"),
            *(
                Setup("engine", f"zero{stage}", precision, offload)
                for stage in range(4)
                for precision in ("fp32", "bf16", "fp16")
                for offload in ((False, True) if stage else (False,))
            ),
        ]
    )
)
if ON_CUDA:  # each ZeRO stage through each front end
    ALL += [Setup(front, "zero1") for front in ("accelerate", "trainer", "lightning")]
    ALL += [Setup("lightning", "zero0")]
RARER = [setup for setup in ALL if setup not in (*MAIN, *FP16)]


def missing_framework(setup):
    package = {"trainer": "transformers", "manual": "lightning", "fabric": "lightning"}
    needed = [package.get(setup.front, setup.front), "deepspeed" * (setup.zero_stage is not None)]
    frameworks = ("accelerate", "transformers", "lightning", "pytorch_lightning", "deepspeed")
    return next((name for name in frameworks if name in needed and not find_spec(name)), None)


def needs_cuda(setup):
    """These front ends refuse FSDP on a CPU, or quietly use DDP there."""
    by_accelerate = setup.front in ("accelerate", "trainer") and setup.back.startswith("fsdp")
    return by_accelerate or (setup.front, setup.back) == ("lightning", "fsdp1")


def stock_cannot_run(setup):
    if needs_cuda(setup) and not ON_CUDA:
        return "needs a GPU or the stand-in: make test-nccl"
    if name := missing_framework(setup):
        return f"{name} is not installed"
    if setup.back.startswith("fsdp") and older("torch", "2.6"):
        return "this torch has no FSDP on a CPU"
    if (setup.front, setup.back) == ("trainer", "fsdp2") and older("transformers", "5"):
        return "this Trainer selects FSDP2 only through Accelerate's launcher"
    needs_wrapper = setup.precision != "fp32" and setup.back in ("zero0", "zero1+fp32grads")
    if needs_wrapper and older("deepspeed", "0.15"):
        return "this DeepSpeed's fp16 and bf16 optimizers do not run on a CPU"
    return None


def over(setups, slow=()):
    """Parametrize a test by `setup`. Those in `slow` are left to `make test-slow`."""

    def case(setup):
        why = stock_cannot_run(setup)
        marks = [pytest.mark.skipif(bool(why), reason=why or "")]
        if setup in slow:
            marks.append(pytest.mark.slow)
        return pytest.param(setup, id=str(setup), marks=marks)

    return pytest.mark.parametrize("setup", list(map(case, setups)))
