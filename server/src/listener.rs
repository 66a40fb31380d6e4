//! Accepting HTTP connections, and draining them at shutdown.

mod meter;

use std::{convert::Infallible, io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, extract::Request};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{io::InspectReader, sync::CancellationToken};

use self::meter::{MAX_READ_BUFFER_BYTES, READ_BUFFER_BUDGET_BYTES, ReadBufferMeter};
use crate::response::reserve_response_memory;

const MAX_CONNECTIONS: u32 = 16_384;
/// The size of each budget for large responses that clients have not read yet.
const RESPONSE_BUDGET_BYTES: usize = 64 << 20;
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be idle, take to send a request's headers, or leave a response unread.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The state that all connections share.
struct ConnectionContext {
    tls_acceptor: Option<TlsAcceptor>,
    router: Router,
    read_buffer_budget: Arc<Semaphore>,
    /// Memory for responses to safe methods such as GET.
    read_response_budget: Arc<Semaphore>,
    /// Memory for other responses. It is separate so that slow readers cannot cause a 503 for a committed write.
    write_response_budget: Arc<Semaphore>,
}

/// Listens on `address`, and returns the socket with the address that it is bound to.
pub fn bind_socket(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // With the default backlog of 128, each further connection in a burst would wait a second to retransmit its SYN.
    let listener = socket.listen(MAX_CONNECTIONS)?;
    let bound_address = listener.local_addr()?;
    Ok((listener, bound_address))
}

/// Serves `router` on `listener` until `draining` is cancelled, then waits for the requests in progress.
pub async fn serve_http(
    listener: TcpListener,
    tls_acceptor: Option<TlsAcceptor>,
    router: Router,
    draining: CancellationToken,
) {
    let context = Arc::new(ConnectionContext {
        tls_acceptor,
        router,
        read_buffer_budget: Semaphore::new(READ_BUFFER_BUDGET_BYTES).into(),
        read_response_budget: Semaphore::new(RESPONSE_BUDGET_BYTES).into(),
        write_response_budget: Semaphore::new(RESPONSE_BUDGET_BYTES).into(),
    });
    let connection_permits = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accept_connection = async || {
        let permit = connection_permits.clone().acquire_owned().await.map_err(io::Error::other)?;
        let (stream, _) = listener.accept().await?;
        io::Result::Ok((stream, permit))
    };
    while let Some(result) = draining.run_until_cancelled(accept_connection()).await {
        let Ok((stream, permit)) = result else {
            // The usual cause is a temporary lack of file descriptors.
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let context = context.clone();
        let draining = draining.child_token();
        tokio::spawn(async move {
            let _permit = permit;
            serve_tcp_connection(stream, &context, draining).await;
        });
    }
    drop(listener);
    let _ = connection_permits.acquire_many(MAX_CONNECTIONS).await;
}

/// Serves one connection. Its large futures are boxed, so that a connection that has sent nothing uses little memory.
async fn serve_tcp_connection(stream: TcpStream, context: &ConnectionContext, draining: CancellationToken) {
    let _ = stream.set_nodelay(true);
    // The kernel then closes the connection of a client that stops reading, which frees its response's resources.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(IDLE_TIMEOUT));

    let mut first_byte = [0];
    let peek_result = draining.run_until_cancelled(timeout(IDLE_TIMEOUT, stream.peek(&mut first_byte))).await;
    let Some(Ok(Ok(_))) = peek_result else { return };

    let Ok(meter) = ReadBufferMeter::new(&context.read_buffer_budget) else { return };
    let stream = InspectReader::new(stream, {
        let meter = meter.clone();
        move |bytes| meter.record_read(bytes.len())
    });
    let connection = async {
        let Some(tls_acceptor) = &context.tls_acceptor else {
            return serve_requests(stream, context, &meter, draining).await;
        };
        if let Ok(Ok(stream)) = timeout(TLS_HANDSHAKE_TIMEOUT, Box::pin(tls_acceptor.accept(stream))).await {
            Box::pin(serve_requests(stream, context, &meter, draining)).await;
        }
    };
    meter.budget_exhausted.run_until_cancelled(Box::pin(connection)).await;
}

/// Serves HTTP/1 requests until the client disconnects, or `draining` is cancelled and the current one has finished.
async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    context: &ConnectionContext,
    meter: &ReadBufferMeter,
    draining: CancellationToken,
) {
    let router = TowerToHyperService::new(context.router.clone());
    let service = service_fn(|request: Request<_>| {
        let budget =
            if request.method().is_safe() { &context.read_response_budget } else { &context.write_response_budget };
        let response_future = router.call(request);
        async move {
            let mut response = reserve_response_memory(response_future.await?, budget).await;
            meter.record_response(&mut response);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_READ_BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    let result = draining.run_until_cancelled(connection.as_mut()).await;
    if result.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
