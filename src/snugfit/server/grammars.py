"""Compiles grammars aside, so that a large one holds up no other request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from snugfit.config.constants import MIB
from snugfit.engine.grammar import Grammar, Structure
from snugfit.engine.prompts import InputProcessor
from snugfit.server.guards import Reservation
from snugfit.utils.errors import InputError

MAX_COMPILE_SECONDS = 20
_SMALL_CHARACTERS = 2**14
_BYTES_PER_GRAMMAR = MIB // 4
_BYTES_PER_CHARACTER = 200


class GrammarCompiler:
    """A compilation cannot be interrupted. Large grammars have a thread of their own, so small ones never wait."""

    def __init__(self) -> None:
        self._small_executor = ThreadPoolExecutor(4, "snugfit-grammars")
        self._large_executor = ThreadPoolExecutor(1, "snugfit-large-grammars")

    async def compile(self, processor: InputProcessor, structure: Structure, reservation: Reservation) -> Grammar:
        num_characters = len(str(structure.definition))
        reservation.reserve(_BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * num_characters, "Its schema")
        executor = self._small_executor if num_characters <= _SMALL_CHARACTERS else self._large_executor
        compiling = executor.submit(lambda: processor.grammars.compile(structure))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(compiling), MAX_COMPILE_SECONDS)
        except TimeoutError:
            raise InputError(f"The schema or grammar was not compiled within {MAX_COMPILE_SECONDS} seconds.") from None
