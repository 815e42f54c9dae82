"""The same conversions without tfrecast, each written for speed."""

MODULES = {
    "tfx-bsl": "benchmarks.peers.tfx_pool",
    "tf.data": "benchmarks.peers.tf_data",
    "beam": "benchmarks.peers.tfx_beam",
}
