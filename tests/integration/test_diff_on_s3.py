from support.datasets import write_dataset
from support.servers import make_error_response


def test_diff_and_verify_read_output_on_s3(cli, s3, tmp_path, schema_file):
    data, out = write_dataset(tmp_path / "data", [10, 20]), s3.get_url("out")
    arguments = "--input", data, "--output", out, "--schema", schema_file, "--num_shards=2"
    assert cli("convert", *arguments, *s3.flags).code == 0
    s3.calls.clear()
    assert cli("diff", data, out, *s3.flags).code == 0
    assert cli("verify", *(part for flag in s3.flags for part in flag.split("=", 1)), out).code == 0
    assert {call.method for call in s3.calls} <= {"GET", "HEAD"}

    first, second = (f"out/part-0000{n}-of-00002.parquet" for n in range(2))
    s3.client.put_object(Bucket=s3.bucket, Key=second, Body=s3.read_object(first))
    code, stdout, _ = cli("verify", out, *s3.flags)
    assert (code, stdout.startswith(f"changed: {s3.get_url(second)}")) == (1, True)
    s3.inject_fault = lambda call: make_error_response() if ".meta" in call.key else None
    code, stdout, _ = cli("diff", data, out, *s3.flags)
    assert (code, "15 rows equal, 15 only in A, 15 only in B" in stdout) == (1, True)
