"""Must work without a warning: main() sets boto3 up for its own use, and workers build clients that do not depend on it."""

import logging
import os
import warnings

os.environ.update(
    AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true"
)

import boto3

from safeloader import DataLoader, SafeLoaderWarning


class Objects:
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return (
            boto3.Session(region_name="eu-west-1").client("s3").meta.region_name
        )  # no request is made


if __name__ == "__main__":
    boto3.set_stream_logger("botocore", logging.ERROR)
    boto3.setup_default_session(region_name="eu-west-1")
    uploads = boto3.client("s3")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        got = next(iter(DataLoader(Objects(), batch_size=2, num_workers=1)))
    assert [*got] == ["eu-west-1"] * 2, got
    alarms = [str(w.message) for w in seen if w.category is SafeLoaderWarning]
    assert not alarms, alarms
    print("OK")
