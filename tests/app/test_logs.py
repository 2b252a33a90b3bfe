import subprocess
import sys

SCRIPT = """
import asyncio, aiokafka.errors, warptape.cli
warptape.cli.start_logging()
async def main():
    for error in (aiokafka.errors.KafkaConnectionError("abandoned"), ValueError("a bug")):
        asyncio.Future().set_exception(error)
asyncio.run(main())
"""


def test_requests_that_aiokafka_abandons_print_no_traceback_but_other_errors_do():
    log = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stderr
    assert "a bug" in log and "abandoned" not in log
