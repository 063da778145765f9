"""Gradients are not read while another thread may be training, and are read beside any other thread."""

import pytest

SETUP = """
%torch_watch off
import _thread, asyncio, functools, queue, sys, threading, time, types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from ipy_torchenv.probe import threads

model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(30))), torch.ones(4, 8)
stop, begun, before = threading.Event(), threading.Event(), len(sys._current_frames())
endings = [stop.set]

def start(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()

def pause():
    begun.set()
    stop.wait()

def step():
    torch.autograd.grad(model(x).sum(), [*model.parameters()])

def library(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"/site-packages/{name}.py", "exec"), vars(module))
    endings.append(lambda: sys.modules.pop(name))
    return module
"""
END = """
for ending in endings:
    ending()
deadline = time.monotonic() + 20
while len(sys._current_frames()) > before:
    assert time.monotonic() < deadline, threading.enumerate()
    time.sleep(0.01)
"""
MAY_TRAIN = {
    "asleep before a helper": "start(lambda: (pause(), step()))",
    "given a model": "start(lambda net: (pause(), net), model)",
    "in a closure": "start((lambda job: lambda: (pause(), job()))(step))",
    "importing torch itself": "def work():\n    pause()\n    import torch.func as f\nstart(work)",
    "a subclass": "class Worker(threading.Thread):\n    def run(self): pause(); self.go()\n    def go(self): step()\n"
    "Worker().start()",
    "fed by a queue": "jobs = queue.Queue(); jobs.put(step)\n"
    "def work():\n    job = jobs.get(); pause(); job()\nstart(work)",
    "a timer": "timer = threading.Timer(600, step); timer.start(); endings.append(timer.cancel); begun.set()",
    "a coroutine": "async def work():\n    begun.set()\n    while not stop.is_set(): await asyncio.sleep(0.01)\n"
    "    step()\nstart(asyncio.run, work())",
    "a library's loop": "start(library('fitting', 'from torch import nn\\ndef fit(wait): wait()').fit, pause)",
    "a library's callback": "start(library('tuning', 'def tune(wait, job): wait(); job()').tune, pause, step)",
    "an executor's job": "pool = ThreadPoolExecutor(1); pool.submit(lambda net: pause(), model)\n"
    "endings.append(pool.shutdown)",
    "an executor's next job": "pool = ThreadPoolExecutor(1); pool.submit(stop.wait); pool.submit(step); begun.set()\n"
    "endings.append(pool.shutdown)",
    "unknown to threading": "_thread.start_new_thread(lambda: (pause(), step()), ())",
    "marked": "start(library('plain', 'def go(jobs, wait): jobs.pop()(); wait()').go, [threads.note_training], pause)",
}
HARMLESS = {
    "the kernel's own": "begun.set()",
    "a heartbeat": "beats = [0.5] * 5000\ndef beat():\n    pause(); beats.append(time.time())\nstart(beat)",
    "a library without torch": "start(library('polling', 'def poll(wait): wait()').poll, pause)",
    "an idle executor": "pool = ThreadPoolExecutor(1, initializer=step); pool.submit(threads.note_training).result()\n"
    "endings.append(pool.shutdown); begun.set()",
    "an idle pool": "pool = ThreadPool(2); pool.apply(step); endings.append(pool.terminate); begun.set()",
    "tqdm's monitor": "import tqdm\nendings.append(tqdm.TMonitor(tqdm.tqdm, 600).exit); begun.set()",
    "a loader's feeder": "batches = [iter(torch.utils.data.DataLoader(x, num_workers=1))]; next(batches[0])\n"
    "endings.append(batches.clear); begun.set()",
    "a loader's pinning": "from torch.utils.data._utils import pin_memory\n"
    "start(types.FunctionType((lambda batch, wait: wait()).__code__, vars(pin_memory)), x, pause)",
}
LOOPS = {
    "autograd.grad": "loss = model(x).sum(); torch.autograd.grad(loss, [*model.parameters()])",
    "part of the parameters": "model.zero_grad(); loss = model(x).sum(); loss.backward(); opt.step(); time.sleep(1e-4)",
    "torch.func": "loss, pull = torch.func.vjp(model, x); pull(loss, retain_graph=False)",
}


@pytest.fixture
def threaded(kernel):
    kernel.ok(SETUP)
    yield kernel
    kernel.ok(END)
    kernel.ok("%torch_watch on")


@pytest.mark.parametrize("code", MAY_TRAIN.values(), ids=MAY_TRAIN)
def test_a_thread_that_may_train_is_named_even_while_it_waits(threaded, code):
    threaded.ok(f"{code}\nassert begun.wait(60)")
    assert any("training" in reason for reason in threaded.report()["skipped"])


@pytest.mark.parametrize("code", HARMLESS.values(), ids=HARMLESS)
def test_other_threads_cause_no_skipping(threaded, code):
    threaded.ok(f"{code}\nassert begun.wait(60)")
    assert threaded.report()["skipped"] == []


def test_each_magic_says_what_it_leaves_out_until_the_thread_ends(threaded):
    threaded.ok("loss = model(x).sum(); start(lambda: (pause(), step()))")
    captured = "%%show_grads model\nmodel(x).sum().backward()"
    for magic in "%torch_mem", "%show_graph loss", "%show_grads", "%show_grads model --of loss", captured:
        assert "training" in threaded.ok(magic).shown, magic
    for magic in "%torch_move cpu", "%gradcheck model[0](x)":
        assert "may be training" in threaded.refusal(magic)
    threaded.ok(END)
    assert "training" not in threaded.ok("%show_grads model --of loss").shown


@pytest.mark.parametrize("level", ["off", "on"])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_looking_again_and_again_does_not_crash(threaded, loop, level):
    threaded.ok(f"""%torch_watch {level}
opt = torch.optim.SGD(model[-1].parameters(), 0.01)
def work():
    global loss
    while not stop.is_set():
        {loop}
        begun.set()
endings.append(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
sys.setswitchinterval(1e-4)
start(work)
assert begun.wait(60)
""")
    threaded.ok("for _ in range(10):\n    %check_graph -q\n    %torch_mem -q\n    %torch_params -q\n    %show_grads -q")
    assert threaded.value("threads.training() is not None")
