"""TensorFlow's parameter server, in graph mode, where nothing but its runtime is timed."""

import multiprocessing

import tensorflow as tf
from contest import timed
from workloads import PARAMETERS, free_port


def _serve(cluster):
    tf.distribute.Server(cluster, job_name="ps", task_index=0).join()


def dense():
    cluster = {job: [f"127.0.0.1:{free_port()}"] for job in ("ps", "worker")}
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(cluster,))
    server.start()
    try:
        worker = tf.distribute.Server(cluster, job_name="worker", task_index=0)
        with tf.Graph().as_default():
            with tf.device("/job:worker"):
                gradient, copy = (tf.Variable(tf.random.normal([PARAMETERS])) for _ in range(2))
            with tf.device("/job:ps"):
                weights = tf.Variable(tf.random.normal([PARAMETERS]))
                # Its update is one fused kernel.
                optimizer = tf.compat.v1.train.AdamOptimizer()
                with tf.control_dependencies([optimizer.apply_gradients([(gradient, weights)])]):
                    updated = weights.read_value()
            step = copy.assign(updated, read_value=False)
            with tf.compat.v1.Session(worker.target) as session:
                session.run(tf.compat.v1.global_variables_initializer())
                yield timed(lambda: session.run(step), 5)
    finally:
        server.kill()
