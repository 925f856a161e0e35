"""Loading a model from C source."""

import pytest

import heliajax as hj
from heliajax.runtime.loading import read_model_bytes
from tests.support.classifier import build_classifier

DATA = build_classifier().to_bytes()
HEX = ", ".join(f"0x{byte:02x}" for byte in DATA)
DECIMAL = ",\r\n".join(map(str, DATA))
SIGNED = ",".join(str((byte + 128) % 256 - 128) for byte in DATA)
OCTAL = ", ".join(f"(uint8_t)0{byte:o}u" for byte in DATA)
COMMENTED = "".join(f"0X{byte:X}, /* {{{offset}}}, */ // it's a \"byte\n" for offset, byte in enumerate(DATA))


@pytest.mark.parametrize(
    "source",
    [
        f"unsigned char net_tflite[] = {{\n  {HEX}\n}};\nunsigned int net_tflite_len = {len(DATA)};\n",
        f'#include "a//b.h"\nnamespace net {{\nalignas(16) const uint8_t net[{len(DATA)}] {{{DECIMAL},}};\n}}',
        f'extern "C" {{ const char net[] __attribute__((aligned(8), section("/*"))) = {{{SIGNED}}}; }}',
        f"const int shape[] = {{1, 5}};\nconst std::array<uint8_t, N> net = {{{{{OCTAL}}}}};\nfloat s[] = {{0.5f}};",
        f"\ufeff/* const char old[] = {{{HEX}}}; */\nconst char net[] = {{{COMMENTED}}};",
        f"// A comment that ends with a carriage return.\r#define NET {{ \\\n{HEX} \\\n}}",
    ],
    ids=["xxd", "decimal", "signed", "other arrays", "comments", "macro"],
)
def test_c_array_gives_original_bytes(tmp_path, source):
    path = tmp_path / "net.cc"
    path.write_bytes(source.encode())
    assert read_model_bytes(path) == DATA
    model = hj.load(path)
    assert (model.source_path, model.outputs[0].name) == (path, "scores")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("extern const unsigned char net[];", "not a header that only declares it"),
        (f"char a[] = {{{HEX}}}; char b[] = {{{HEX}}};", r"defines 2 models \(a, b\)"),
        (f"char net[] = {{{HEX[:600]}", "net has no closing brace"),
        (f"char net[] = {{{HEX}}}; int net_len = {len(DATA) + 12};", "some are missing"),
        (f"char net[] = {{{HEX}, 256}};", f"element {len(DATA)} of net is '256'"),
        (f"char net[] = {{{HEX},\n#if A\n1,\n#endif\n}};", "is '#if A"),
    ],
    ids=["declaration", "two models", "truncated", "missing lines", "not a byte", "preprocessor"],
)
def test_invalid_c_array_is_rejected(tmp_path, source, message):
    (tmp_path / "net.h").write_text(source)
    with pytest.raises(hj.HeliajaxError, match=rf"net\.h: .*{message}"):
        hj.load(tmp_path / "net.h")
