"""Small models in ONNX's text form."""

import onnx.parser

import strop


def model_of(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')


def compiled(text, threads=1, **options):
    return strop.compile(model_of(text), threads=threads, **options)
