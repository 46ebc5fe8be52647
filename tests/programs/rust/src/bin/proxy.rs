//! A tokio service that passes each connection on to the port of its argument.

use std::io;
use tokio::net::{TcpListener, TcpStream};

async fn forward(mut client: TcpStream, port: u16) -> io::Result<(u64, u64)> {
    let mut upstream = TcpStream::connect(("127.0.0.1", port)).await?;
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await
}

fn main() -> io::Result<()> {
    let port = std::env::args().nth(1).unwrap().parse().unwrap();
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        println!("port {}\nready", listener.local_addr()?.port());
        loop {
            tokio::spawn(forward(listener.accept().await?.0, port));
        }
    })
}
