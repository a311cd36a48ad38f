"""A vLLM engine in a process of its own, for `serving.py` and `serving_logprobs.py`.

`Engine` starts this file as that process, and calls the methods of a `_Served` there.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

PREFILL = 4096
DEFAULT, OURS, FP8 = CONTENDERS = ("default", "cudnn_srelu", "allow_fp8")

_PROMPT = 32  # tokens before decoding
_SETTLING_STEPS = 8  # By then every request is decoding.

Json = dict[str, Any]
Kernel = tuple[float, float, str]  # its start and end in µs, and its name


class Engine(contextlib.AbstractContextManager):
    """`vllm.LLM(**arguments)` as one contender. Its log, and vLLM's caches, stay under `work`."""

    def __init__(self, work: Path, contender: str, arguments: Json) -> None:
        (own := work / contender).mkdir(parents=True, exist_ok=True)
        # The engine runs in the process that has the profiler.
        environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(own)}
        if contender == FP8:
            (own / "engines.yaml").write_text("version: 1\nallow_fp8: true\n")
            environment["CUDNN_SRELU_ENGINE_CONFIG"] = str(own / "engines.yaml")
        self._name, self._log = f"{contender}, on {arguments['model']}", own / "log.txt"
        self._connection, theirs = multiprocessing.Pipe()
        began = time.perf_counter()
        with theirs, self._log.open("w") as log:
            command = [sys.executable, __file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )
        self.methods = self.call("start", arguments | {"quantization": None if contender == DEFAULT else OURS})
        self.start_up_s = time.perf_counter() - began

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self.__exit__()
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])
            raise SystemExit(f"{ending}\nerror: vLLM failed as {self._name}") from None

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._process.wait()


class _Served:
    def start(self, arguments: Json) -> list[str]:
        """Returns the names of the layers' quantization methods."""
        from vllm import LLM

        self.llm, self.request_ids = LLM(**arguments), map(str, itertools.count())
        (methods,) = self.llm.apply_model(_methods)
        if any(name.startswith("CudnnSrelu") for name in methods) != bool(arguments["quantization"]):
            raise RuntimeError(f"with quantization={arguments['quantization']}, the layers' methods are {methods}")
        return methods

    def logprobs(self, prompt: list[int]) -> list[float]:
        (scored,) = self.llm.generate({"prompt_token_ids": prompt}, _sampling(1, prompt_logprobs=0), use_tqdm=False)
        return [each[token].logprob for token, each in zip(prompt[1:], scored.prompt_logprobs[1:], strict=True)]

    def wall_ms(self, batch: int | None, steps: int) -> float:
        with self._stepping(batch, steps) as run:
            began = time.perf_counter()
            run()
            return 1e3 * (time.perf_counter() - began) / steps

    def kernels(self, batch: int | None, steps: int) -> list[Kernel]:
        """The profiler slows every later launch, so this comes after the wall clock."""
        on_gpu = [torch.profiler.ProfilerActivity.CUDA]
        with self._stepping(batch, steps) as run, torch.profiler.profile(activities=on_gpu) as profile:
            run()
        events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        if not events:
            raise RuntimeError("torch's profiler saw no kernel")
        return [(each.time_range.start, each.time_range.end, each.name) for each in events]

    @contextlib.contextmanager
    def _stepping(self, batch: int | None, steps: int) -> Iterator[Callable[[], None]]:
        """Yields a function that takes that many steps, from an idle GPU to an idle GPU.

        A step decodes a token for each request of the batch, or with no batch is a whole prefill.
        """
        engine, vocabulary = self.llm.llm_engine, range(self.llm.llm_engine.model_config.get_vocab_size())

        def prompt(seed: int, length: int) -> Json:
            return {"prompt_token_ids": random.Random(seed).choices(vocabulary, k=length)}

        ids, long_prompt = list(itertools.islice(self.request_ids, batch or 0)), prompt(0, PREFILL)
        for seed, request in enumerate(ids):
            engine.add_request(request, prompt(seed, _PROMPT), _sampling(2 * _SETTLING_STEPS + steps))

        def run() -> None:
            for _ in range(steps):
                if batch is None:
                    self.llm.generate(long_prompt, _sampling(1), use_tqdm=False)
                elif (running := len(engine.step())) != batch:
                    raise RuntimeError(f"only {running} of {batch} requests are decoding")
            torch.cuda.synchronize()

        for _ in range(_SETTLING_STEPS if batch else 0):
            engine.step()
        torch.cuda.synchronize()
        yield run
        while engine.has_unfinished_requests():
            engine.step()
        torch.cuda.synchronize()


def _sampling(tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    # Sampling keeps the requests' tokens apart, and with them their experts.
    return SamplingParams(temperature=1.0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def _methods(model: Any) -> list[str]:
    return sorted({type(each.quant_method).__name__ for each in model.modules() if getattr(each, "quant_method", None)})


def serve(connection: Connection) -> None:
    """Answers calls until the other end is closed."""
    served = _Served()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        connection.send(getattr(served, method)(*arguments))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)  # An engine in this process has threads that may never end.
