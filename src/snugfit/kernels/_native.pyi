RUN: int
PANEL: int
PAGE: int
SEARCH_ROWS: int
LINES: int
DEPTH: int
LINES_BYTES: int
THREADED: bool

class Kernels:
    name: str

class Cpu:
    def __init__(self, kernels: Kernels, threads: int) -> None: ...

class Norm:
    def __init__(self, weight: list[float], epsilon: float) -> None: ...

class Matrix:
    def __init__(
        self, bits: int, rows: int, columns: int, groups: int, runs_per_group: int, extra: int, *addresses: int
    ) -> None: ...
    def fill(self, cpu: Cpu, codes: int, row_bytes: int, scales: int) -> None: ...

class Factor:
    def __init__(self, lines: int, depth: int, packed: int) -> None: ...
    def pack(self, cpu: Cpu, x: int, line_stride: int, depth_stride: int) -> None: ...

class Expert:
    def __init__(self, gate_up: list[Matrix], down: list[Matrix]) -> None: ...

class Router:
    def __init__(self, weight: int, top_k: int, renormalizes: bool) -> None: ...

class Mixture:
    def __init__(self, experts: list[Expert]) -> None: ...
    def forward(self, cpu: Cpu, x: int, *routing_then_out: int) -> None: ...

class Step:
    def __init__(
        self, tokens: int, sequences: int, table_width: int, starts: int, positions: int, slots: int, table: int
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        dim: int,
        window: int,
        scale: float,
        softcap: float,
        pages: int,
        keys: int,
        values: int,
    ) -> None: ...

class Block:
    def __init__(self, *parts: Norm | list[Matrix] | Mixture | Router | float) -> None: ...
    def forward(
        self, cpu: Cpu, attention: Attention, step: Step, cos: int, sin: int, rotary_dim: int, hidden: int
    ) -> None: ...

def supported_kernels() -> list[Kernels]: ...
def add_product(cpu: Cpu, a: Factor, b: Factor, upper: bool, out: int) -> None: ...
def project(cpu: Cpu, matrices: list[Matrix], x: int, tokens: int, out: int) -> None: ...
def attend(cpu: Cpu, attention: Attention, step: Step, qkv: int, out: int) -> None: ...
def search(cpu: Cpu, columns: int, rows: int, candidates: int, tensors: list[int], grid: tuple[float, ...]) -> None: ...
